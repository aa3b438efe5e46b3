"""Causal attention over a KV cache."""

import math
from dataclasses import dataclass, replace
from itertools import product

from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, power_of_two_from
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.fragments import WARP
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
    least_span: int = 1

    def dispatch(
        self, step: Step, cache: KvCache, constants: dict[str, Constant], arguments: tuple[Argument, ...]
    ) -> Dispatch:
        heads, size = cache.heads, self.sets * self.queries
        tiles = divide_up(step.count * heads.count // heads.kv_count, size)
        slots = heads.kv_count * tiles if self.splits > 1 else 1
        partials = step.workspace.scratch("partial attention", slots * self.splits * size * (cache.dims + 4) * 4)
        finished = step.workspace.scratch("finished splits", slots * 4, zeroed=True)
        variant = kernel(
            "attention_scalar",
            **constants,
            THREADS=self.threads,
            LANES=self.lanes,
            QUERIES=self.queries,
            SETS=self.sets,
            SPLITS=self.splits,
            LEAST_SPAN=self.least_span,
        )
        return Dispatch(variant, (heads.kv_count, tiles, self.splits), (Out(partials), Out(finished), *arguments))


@dataclass(frozen=True)
class FragmentTile:
    """The constants of `attention_registers.slang`."""

    warps: int
    keys: int

    def shared_memory(self, dims: int) -> int:
        return 2 * self.keys * (2 * dims + 16)

    def dispatch(
        self, step: Step, cache: KvCache, constants: dict[str, Constant], arguments: tuple[Argument, ...]
    ) -> Dispatch:
        heads, orders = cache.heads, step.workspace.fragments or {}
        variant = kernel("attention_registers", **constants, **orders, THREADS=WARP * self.warps, KEYS=self.keys)
        tiles = divide_up(step.count * heads.count // heads.kv_count, 16 * self.warps)
        return Dispatch(variant, (heads.kv_count, tiles), arguments)


AttentionTile = ScalarTile | FragmentTile


@dataclass(frozen=True)
class Attention:
    heads: Heads
    format: KvFormat
    tokens: int
    deep: bool

    def default(self, workspace: Workspace) -> AttentionTile:
        capabilities, dims = workspace.capabilities, self.format.dims(self.heads.size)
        sharing = self.heads.count // self.heads.kv_count
        # Halves can't hold what bf16 can, and a larger head's results don't fit in registers.
        in_halves = self.format.narrow_float != "BFloat" and dims <= 256
        if self.tokens > 1 and workspace.fragments and capabilities.matrix_attention and in_halves:
            tiles = [FragmentTile(8 if self.tokens > 128 else 4, keys) for keys in (64, 32, 16)]
            return next(tile for tile in tiles if tile.shared_memory(dims) <= capabilities.shared_memory)

        lanes = min(power_of_two_from(dims // 8), 32)  # an octet for each thread
        queries = max(count for count in (1, 2, 3, 4) if sharing % count == 0) if dims <= 256 else 1
        if capabilities.cpu:
            threads = max(8, capabilities.subgroup_size)
            if self.tokens > 1:
                return ScalarTile(threads, min(lanes, threads), 4 if dims <= 128 else 1, threads // min(lanes, threads))
            return ScalarTile(threads, min(lanes, threads), queries, splits=16, least_span=256)
        if self.tokens > 1:
            return ScalarTile(128, lanes, 4 if dims <= 256 else 2, 128 // lanes)
        threads = min(256, capabilities.max_threads)
        if not self.deep:
            return ScalarTile(threads, lanes, 1)
        splits = divide_up(2 * capabilities.cores, self.heads.count // queries)
        return ScalarTile(threads, lanes, queries, splits=splits, least_span=64)

    def candidates(self, workspace: Workspace) -> list[AttentionTile]:
        default, dims = self.default(workspace), self.format.dims(self.heads.size)
        if isinstance(default, FragmentTile):
            tiles = [FragmentTile(warps, keys) for warps, keys in product((4, 8), (32, 64, 128))]
            return [tile for tile in tiles if tile.shared_memory(dims) <= workspace.capabilities.shared_memory]
        if workspace.capabilities.cpu:
            return [default]
        sizes = [size for size in (128, 256, 512) if size <= workspace.capabilities.max_threads]
        lanes = [default.lanes, default.lanes // 2]
        if self.tokens > 1:
            return [
                ScalarTile(t, n, q, t // n) for t, n, q in product(sizes[:2], [*lanes, default.lanes // 4], (2, 4)) if n
            ]
        if not self.deep:
            return [ScalarTile(t, n, 1) for t, n in product([*sizes, 1024], lanes)]
        splits = (max(1, default.splits // 2), default.splits - 1, 2 * default.splits - 2)
        return [replace(default, threads=t, lanes=n, splits=s) for t, n, s in product(sizes, lanes, splits) if s]


def attend(step: Step, queries: Buffer, cache: KvCache, scale: float) -> Rows:
    """The batch's keys and values must be in the cache already."""
    heads = cache.heads
    output = step.rows("attention", step.count, heads.count * heads.size)
    tile = step.tile("attention", Attention(heads, cache.format, step.count, step.count == 1 and step.depth >= SHALLOW))
    constants: dict[str, Constant] = {
        "Kv": cache.format.slang_type,
        "HEADS": heads.count,
        "KV_HEADS": heads.kv_count,
        "HEAD": heads.size,
        "DIMS": cache.dims,
        "WINDOW": heads.window,
        "SCALE": scale * math.log2(math.e),
    }
    arguments = (step.batch, queries, cache.keys, cache.values, Out(output.buffer), cache.capacity)
    seen = min(step.depth + (step.count + 1) // 2, heads.window or cache.capacity)
    step.add(
        "attention",
        tile.dispatch(step, cache, constants, arguments),
        bytes=seen * heads.bytes_per_position(cache.format),
        flops=4 * step.count * seen * heads.count * heads.size,
    )
    return output
