"""Attention over the compressed cache of multi-head latent attention (MLA), https://arxiv.org/abs/2405.04434.

A head's keys and values are linear in one latent for each token. So its queries can be taken into the latents' space
instead, and its results out of it, which is called absorption. All heads then attend to the latents themselves.
"""

from dataclasses import dataclass

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.attention import Layer
from vkinfer.ops.attention_tiles import LatentAttention, LatentTile, RowTile
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.head_linear import head_linear, row_per_head, store_halves
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import KvCache
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix


@dataclass(frozen=True)
class LatentProjections:
    """What a layer has made of its tokens. Both parts of the queries have a row for each head of each token."""

    queries: Rows
    turning_queries: Rows
    """The part of the queries that RoPE turns."""
    keys: Rows
    """Each token's latent, and then the part of its key that RoPE turns."""


def attend_to_latents(
    step: Step, inputs: LatentProjections, absorption: Matrix, norm: Norm, rope: Rope, cache: KvCache, scale: float
) -> Rows:
    """Adds a layer's attention to the step, and puts the batch's keys into the cache.

    `absorption` takes each head's queries into the latents' space, and `norm` is that of the latents. The result is a
    weighted sum of latents for each head of each token.
    """
    heads, shape = cache.heads, step.shape
    output = step.rows("attention", inputs.queries.count, heads.value_size)
    layer = Layer(step, inputs.keys, Preparation(rope), cache, output, scale)
    by_prompt = LatentAttention(heads, cache.format, shape.rows, False)
    by_row = LatentAttention(heads, cache.format, 1, layer.deep, shape.split_rows)
    prompts = step.choose("attention", by_prompt) if shape.prompts else None
    single_rows = step.choose("attention", by_row) if shape.split_rows else None
    (halves,) = {isinstance(tile, LatentTile) for tile in (prompts, single_rows) if tile}
    assert isinstance(single_rows, RowTile | None)

    threads, subgroup = step.threads(128), step.workspace.capabilities.narrow_subgroup_size
    pairs = heads.count * (cache.dims - heads.value_size) // 2
    sources = inputs.keys.buffer, inputs.turning_queries.buffer, norm.weights, rope.turns
    compress = Dispatch(
        kernel("attention_compress", subgroup, **layer.constants, THREADS=threads, EPSILON=norm.epsilon, HALVES=halves),
        (1 + divide_up(pairs, threads), shape.rows),
        (step.part("rows"), *step.page_tables(offset=cache.offset), *sources, Out(layer.queries)),
    )
    floats = Epilogue(f"Store<{cache.dims}>", (Out(layer.queries),))
    queries = store_halves(layer.queries, cache.dims, layer.scale) if halves else floats
    into = row_per_head(heads.count, heads.value_size, queries)
    head_linear(step, "query absorption", inputs.queries, heads.count, absorption, into, compress)
    step.note_kernels(by_row, layer.attend(prompts, single_rows, prepared=True))
    return output
