"""Attention over the paged KV cache: flash attention for prompts, and flash-decoding for single rows.

See https://arxiv.org/abs/2307.08691 and https://crfm.stanford.edu/2023/10/12/flashdecoding.html.
"""

import math
from dataclasses import replace

from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.commands import Dispatch, Out, Stage
from vkinfer.gpu.kernel import Constant, Kernel, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.attention_tiles import (
    Attention,
    AttentionTile,
    CoopmatAttentionTile,
    FragmentTile,
    RowTile,
    ScalarTile,
    head_lanes,
)
from vkinfer.ops.heads import Preparation
from vkinfer.ops.kv_cache import KvCache
from vkinfer.ops.sparse import SelectedBlocks
from vkinfer.ops.step import Rows, Step

SHALLOW = 512
"""Up to this depth a decode step's attention is bound by latency, and beyond it by memory: each has its tile."""


def spare_splits(capabilities: Capabilities) -> int:
    """How many splits a batch's rows get among them. With the usual eight KV heads, that is four for each core."""
    return max(capabilities.cores // 2, 16)


def attend(
    step: Step,
    projections: Rows,
    preparation: Preparation,
    cache: KvCache,
    scale: float,
    sinks: Buffer | None = None,
    causal: bool = True,
    softcap: float = 0,
    selected: SelectedBlocks | None = None,
) -> Rows:
    """Adds a layer's attention to the step, and puts the batch's keys and values into the cache.

    `sinks` are scores times log2(e). With a `softcap`, each scaled score becomes softcap * tanh(score / softcap).
    With `selected`, attention is sparse: each row sees only its own choice of keys.

    However many sequences there are, one dispatch serves all the prompts, and one all the decoding rows.
    """
    heads, shape = cache.heads, step.shape
    output = step.rows("attention", projections.count, heads.count * heads.size)
    layer = Layer(step, projections, preparation, cache, output, scale, sinks, causal, softcap, selected)
    prompts = step.choose("attention", Attention(heads, cache.format, shape.rows, False)) if shape.prompts else None
    by_row = Attention(heads, cache.format, 1, layer.deep, shape.split_rows)
    single_rows = step.choose("attention", by_row) if shape.split_rows else None
    assert isinstance(single_rows, ScalarTile | None)
    if prompts or shape.verifies:
        halves = isinstance(prompts, FragmentTile | CoopmatAttentionTile)
        prepare = layer.prepare(halves, isinstance(prompts, CoopmatAttentionTile))
        step.add("attention prepare", prepare, bytes=2 * projections.buffer.size)
    step.note_kernels(by_row, layer.attend(prompts, single_rows, prepared=shape.verifies))
    return output


class Layer:
    """One layer's attention in one step. Its kernels all take the `Attention` of `attention.slang`."""

    def __init__(
        self,
        step: Step,
        projections: Rows,
        preparation: Preparation,
        cache: KvCache,
        output: Rows,
        scale: float,
        sinks: Buffer | None = None,
        causal: bool = True,
        softcap: float = 0,
        selected: SelectedBlocks | None = None,
    ) -> None:
        self._step, self._cache, self._heads, self._output = step, cache, (heads := cache.heads), output
        self._sharing, self._subgroup = heads.count // heads.kv_count, step.workspace.capabilities.narrow_subgroup_size
        self.deep = step.shape.deep and not 0 < heads.window <= SHALLOW
        # A tile of halves that starts at the last query must end inside the buffer.
        self.queries = step.scratch("queries", max(projections.count * heads.count, 64) * cache.dims * 4)
        self.scale = scale * math.log2(math.e)
        self._inputs = (*preparation.arguments(projections), sinks or self.queries)
        self.constants: dict[str, Constant] = {
            **preparation.constants(heads, projections),
            "Kv": cache.format.slang_type,
            "HEADS": heads.count,
            "KV_HEADS": heads.kv_count,
            "HEAD": heads.size,
            "VALUE_HEAD": heads.value_size,
            "DIMS": cache.dims,
            "WINDOW": heads.window,
            "CAUSAL": causal,
            "SINKS": sinks is not None,
            "SCALE": self.scale,
            "SOFTCAP": softcap * math.log2(math.e),
            "SPLITS": 1,
            **(selected.constants if selected else {}),
            **(step.layout.pictures.constants(heads.window) if step.layout.pictures and step.shape.prompts else {}),
        }
        self._selected = selected.buffer if selected else self.queries

    def prepare(self, halves: bool = False, grouped: bool = False) -> Dispatch:
        threads = self._step.threads(128)
        lanes = min(head_lanes(self._cache.dims), threads)
        modes = {"HALVES": halves, "GROUPED": grouped}
        variant = kernel("attention_prepare", self._subgroup, **self.constants, THREADS=threads, LANES=lanes, **modes)
        workgroups = sum(divide_up(count * lanes, threads) for count in (self._heads.count, self._heads.kv_count))
        return self._dispatch(variant, (workgroups, self._step.shape.rows), splits="pictures")

    def attend(self, prompts: AttentionTile | None, single_rows: RowTile | None, prepared: bool) -> list[Kernel]:
        """Adds attention itself to the step, with a tile for each kind of row that the step has.

        Returns the kernel of the single rows, if any. Unless they have been `prepared`, it makes its own queries, and
        writes the cache.
        """
        stages, merge = [self._prompts(prompts)] if prompts else [], None
        if single_rows:
            stage, merge = self._single_rows(single_rows, prepared)
            stages.append(stage)
        self._step.stages.append(replace(stages[0], commands=[each for stage in stages for each in stage.commands]))
        if merge:
            self._step.add("attention merge", merge)
        return stages[-1].kernels if single_rows else []

    def _prompts(self, tile: AttentionTile) -> Stage:
        step, shape = self._step, self._step.shape
        modes = {"BY_ROW": False, "DECODE": False, "LONE": False} if isinstance(tile, RowTile) else {}
        tiles = divide_up(shape.rows * self._sharing, tile.size) + shape.prompts - 1  # each may end inside a tile
        groups = self._heads.kv_count * tile.parts(self._cache.dims), tiles
        return self._stage(self._dispatch(tile.kernel(step.workspace, self.constants | modes), groups), shape.rows, 1)

    def _single_rows(self, tile: RowTile, prepared: bool) -> tuple[Stage, Dispatch | None]:
        """The attention of the rows that are not a prompt's, and what merges its splits."""
        step, heads, rows = self._step, self._heads, self._step.shape.split_rows
        splits = tile.splits_of(rows)
        listed = step.layout.splits > 0 and (step.shape.prompts > 0 or (self.deep and splits == 1))
        entries, splits = (step.layout.splits, 1) if listed else (rows, splits)
        merges = step.layout.merges if listed else rows * (splits > 1)
        partials = step.scratch("partial attention", entries * splits * heads.count * (self._cache.dims + 4) * 4)

        constants = self.constants | {"SPLITS": 0 if listed else splits, "LONE": step.shape.rows == 1}
        variant = tile.kernel(step.workspace, constants | {"BY_ROW": True, "DECODE": not prepared})
        groups = heads.kv_count * divide_up(self._sharing, tile.size), entries, splits
        stage = self._stage(self._dispatch(variant, groups, partials), rows, rows)
        threads = step.threads(128 if rows > 1 else 32)  # a lone row has many splits, and a batch many rows
        team = max(threads // 4, 4) if rows > 1 else 4
        merge = kernel("attention_merge", self._subgroup, **constants, THREADS=threads, TEAM=team)
        groups = divide_up(heads.value_size, 4 * team), heads.count, merges
        return stage, self._dispatch(merge, groups, partials, "merges") if merges else None

    def _dispatch(
        self, variant: Kernel, groups: tuple[int, ...], partials: Buffer | None = None, splits: str = "splits"
    ) -> Dispatch:
        """One dispatch of an attention kernel.

        Pages are reached through tables, so barriers can't be derived from them. They follow from `queries`.
        """
        step, output = self._step, self._output.buffer
        batch = map(step.part, ("batch", "rows", "chunks", splits))
        tables = step.page_tables(self._heads.window > 0, self._cache.offset)
        written = map(Out, (self.queries, output, partials or output))
        return Dispatch(variant, groups, (*batch, *tables, *self._inputs, *written, self._selected))

    def _stage(self, dispatch: Dispatch, rows: int, sequences: int) -> Stage:
        heads = self._heads
        keys = self._step.depth + (rows // sequences + 1) // 2
        keys = min(keys, heads.window or keys)
        size = sequences * keys * heads.bytes_per_position(self._cache.format)
        return Stage("attention", [dispatch], size, 2 * rows * keys * heads.count * (heads.size + heads.value_size))
