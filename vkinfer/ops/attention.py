"""Causal attention over a KV cache."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product, starmap

from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import Constant, Kernel, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, power_of_two_from, round_up
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.fragments import WARP
from vkinfer.ops.heads import Preparation
from vkinfer.ops.kv_cache import Heads, KvCache
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.workspace import Workspace

SHALLOW = 512
"""Up to this depth a decode step's attention is bound by latency, and beyond it by memory: each has its tile."""


@dataclass(frozen=True)
class ScalarTile:
    """The constants of `attention_scalar.slang`."""

    threads: int
    lanes: int
    queries: int
    sets: int = 1
    splits: int = 1
    ahead: bool = False

    @property
    def size(self) -> int:
        return self.sets * self.queries

    def workgroups(self, kv_heads: int, tiles: int, dims: int) -> tuple[int, ...]:
        return kv_heads, tiles, self.splits

    def near(self, capabilities: Capabilities) -> int:
        return min(max(capabilities.subgroup_size, self.lanes * self.sets), self.threads)

    def shared_memory(self, dims: int, capabilities: Capabilities) -> int:
        parts, shuffles = self.threads // self.near(capabilities), self.lanes <= capabilities.subgroup_size
        return (parts * self.size * (dims + 4) * 4 if parts > 1 else 0) + (0 if shuffles else 32 * self.threads)

    def kernel(self, step: Step, constants: dict[str, Constant]) -> Kernel:
        return kernel(
            "attention_scalar",
            **constants,
            THREADS=self.threads,
            LANES=self.lanes,
            QUERIES=self.queries,
            SETS=self.sets,
            NEAR=self.near(step.workspace.capabilities),
            AHEAD=self.ahead,
            DECODE=step.count == 1,
        )


@dataclass(frozen=True)
class FragmentTile:
    """The constants of `attention_registers.slang`."""

    warps: int
    keys: int
    value_dims: int

    @property
    def size(self) -> int:
        return 16 * self.warps

    @property
    def splits(self) -> int:
        return 1

    def shared_memory(self, dims: int, capabilities: Capabilities) -> int:
        return 2 * self.keys * (dims + self.value_dims + 16)

    def workgroups(self, kv_heads: int, tiles: int, dims: int) -> tuple[int, ...]:
        return kv_heads * divide_up(dims, self.value_dims), tiles

    def kernel(self, step: Step, constants: dict[str, Constant]) -> Kernel:
        orders = step.workspace.fragments or {}
        sizes = {"THREADS": WARP * self.warps, "KEYS": self.keys, "VALUE_DIMS": self.value_dims}
        return kernel("attention_registers", **constants, **orders, **sizes)


AttentionTile = ScalarTile | FragmentTile


@dataclass(frozen=True)
class Attention:
    heads: Heads
    format: KvFormat
    tokens: int
    deep: bool
    sequences: int = 1
    """That decode side by side."""

    def default(self, workspace: Workspace) -> AttentionTile:
        return self._fitting(self._preferred(workspace), workspace)[0]

    def candidates(self, workspace: Workspace) -> list[AttentionTile]:
        default = self.default(workspace)
        if isinstance(default, FragmentTile):
            return self._fitting(starmap(FragmentTile, product((4, 8), (16, 32, 64), [default.value_dims])), workspace)
        if workspace.capabilities.cpu:
            return [default]
        most_threads = workspace.capabilities.max_threads
        lanes = [count for count in (default.lanes * 2, default.lanes, default.lanes // 2) if 4 <= count <= 32]
        if self.tokens > 1:
            tiles = [ScalarTile(t, n, q, t // n) for t, n, q in product((128, 256), lanes, (4, 8))]
        else:
            splits = {divide_up(default.splits, 2), default.splits, 2 * default.splits} if self.deep else {1}
            sizes = product((128, 256, 512), lanes, sorted(splits))
            tiles = [replace(default, threads=t, lanes=n, splits=s) for t, n, s in sizes]
        return self._fitting((t for t in tiles if t.threads <= most_threads and t.queries <= t.lanes), workspace)

    def _preferred(self, workspace: Workspace) -> list[AttentionTile]:
        """Best first. The later ones take less shared memory."""
        capabilities, dims = workspace.capabilities, self.format.dims(self.heads.size)
        in_halves = self.format.narrow_float != "BFloat"  # halves can't hold what bf16 can
        if self.tokens > 1 and workspace.fragments and capabilities.matrix_attention and in_halves:
            value_dims = round_up(divide_up(dims, divide_up(dims, 128)), 16)
            # The same for a batch of any size, so that a token's result doesn't depend on how much was cached.
            return [FragmentTile(8, keys, value_dims) for keys in (64, 32, 16) if keys * dims <= 8192]

        lanes = _lanes(dims)
        sharing = self.heads.count // self.heads.kv_count
        queries = min(power_of_two_from(sharing), lanes, 4 if dims <= 256 else 2)
        if capabilities.cpu:
            threads = max(8, capabilities.subgroup_size)
            lanes = min(lanes, threads)
            if self.tokens > 1:
                return [ScalarTile(threads, lanes, min(lanes, 4) if dims <= 128 else 1, threads // lanes)]
            return [ScalarTile(threads, lanes, queries, splits=16 if self.deep else 1)]
        if self.tokens > 1:
            return [ScalarTile(128, lanes, min(lanes, 4 if dims <= 256 else 2), 128 // lanes)]
        sizes = [size for size in (256, 128, 64, 32) if size <= capabilities.max_threads]
        if not self.deep:
            if self.sequences * self.heads.count >= 4 * capabilities.cores:  # the cores are full
                return [ScalarTile(size, lanes, min(queries, 2), ahead=True) for size in sizes if size <= 128]
            return [ScalarTile(size, lanes, 1, ahead=True) for size in sizes]
        # Of many sequences one may be far the longest, so each keeps some splits.
        tiles = min(self.sequences, 8) * self.heads.kv_count * divide_up(sharing, queries)
        splits = divide_up(2 * capabilities.cores, tiles)
        return [ScalarTile(size, lanes, queries, splits=splits) for size in sizes]

    def _fitting(self, tiles: Iterable[AttentionTile], workspace: Workspace) -> list[AttentionTile]:
        capabilities, dims = workspace.capabilities, self.format.dims(self.heads.size)
        return [tile for tile in tiles if tile.shared_memory(dims, capabilities) <= capabilities.shared_memory]


def attend(
    step: Step, projections: Rows, preparation: Preparation, cache: KvCache, scale: float, sinks: Buffer | None = None
) -> Rows:
    """Also puts the batch's keys and values into the cache. `sinks` are scores times log2(e)."""
    heads = cache.heads
    seen = min(step.depth + (step.count + 1) // 2, heads.window or cache.capacity)
    deep = step.count == 1 and seen > SHALLOW
    sequences = step.whole.count if step.whole else 1
    tile = step.tile("attention", Attention(heads, cache.format, step.count, deep, sequences))
    output = step.rows("attention", step.count, heads.count * heads.size)
    queries = step.scratch("queries", step.count * heads.count * cache.dims * 4)
    slots = step.count * heads.count * tile.splits if tile.splits > 1 else 0
    partials = step.scratch("partial attention", slots * (cache.dims + 4) * 4)
    constants: dict[str, Constant] = {
        **preparation.constants(heads, projections),
        "Kv": cache.format.slang_type,
        "HEADS": heads.count,
        "KV_HEADS": heads.kv_count,
        "HEAD": heads.size,
        "DIMS": cache.dims,
        "WINDOW": heads.window,
        "RING": heads.ring or 1,
        "SINKS": sinks is not None,
        "SCALE": scale * math.log2(math.e),
        "SPLITS": tile.splits,
    }
    written = map(Out, (queries, cache.keys, cache.values, output.buffer, partials))
    arguments: list[Argument] = [step.batch, *preparation.arguments(projections), sinks or queries]
    arguments += [*written, cache.capacity]

    if step.count > 1:
        threads = step.threads(128)
        lanes = min(_lanes(cache.dims), threads)
        halves = isinstance(tile, FragmentTile)
        prepare = kernel("attention_prepare", **constants, THREADS=threads, LANES=lanes, HALVES=halves)
        workgroups = sum(divide_up(count * lanes, threads) for count in (heads.count, heads.kv_count))
        dispatch = Dispatch(prepare, (workgroups, step.count), arguments)
        step.add("attention prepare", dispatch, bytes=2 * projections.buffer.size)
    tiles = divide_up(step.count * heads.count // heads.kv_count, tile.size)
    dispatch = Dispatch(tile.kernel(step, constants), tile.workgroups(heads.kv_count, tiles, cache.dims), arguments)
    flops = 4 * step.count * seen * heads.count * heads.size
    step.add("attention", dispatch, bytes=seen * heads.bytes_per_position(cache.format), flops=flops)
    if tile.splits > 1:
        merge = kernel("attention_merge", **constants, THREADS=step.threads(32))
        step.add("attention merge", Dispatch(merge, (cache.dims // 16, heads.count, step.count), arguments))
    return output


def _lanes(dims: int) -> int:
    """Threads that share a head: an octet for each."""
    return min(power_of_two_from(dims // 8), 32)
