"""Sparse attention: a small indexer scores blocks of earlier tokens, and each token attends to its best blocks only."""

from vkinfer.arch.linears import read_linears, stack
from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues
from vkinfer.ops.attention import SHALLOW, attend
from vkinfer.ops.batch import PAGE
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import Heads
from vkinfer.ops.linear import linear
from vkinfer.ops.sparse import MOST_QUERY_VALUES, Indexer, IndexShape, select_blocks
from vkinfer.ops.step import Rows, Step


class SparseAttention:
    """Gated attention over x, with norms of its queries and keys, in which a token sees only some earlier ones.

    Those are the tokens of its unfinished block, and of the whole blocks that have the highest sum of
    max(query . key, 0) over the indexer's queries. A layer with no indexer sees them all.
    """

    def __init__(self, source: Source, block: str, heads: Heads, rope: Rope) -> None:
        self.scale = source.factor("attention.scale", heads.size**-0.5)
        query_norm, key_norm = (source.norm(f"{block}.attn_{kind}_norm", heads.size) for kind in "qk")
        self.preparation = Preparation(rope, query_norm, key_norm, gated=True)
        self.cache, self.indexer = source.layout.of(block).kv_cache(heads), _read_indexer(source, block, rope)

        query_rows, kv_rows = heads.count * heads.size, heads.kv_count * heads.size
        rows = {"attn_q": 2 * query_rows, "attn_k": kv_rows, "attn_v": kv_rows}
        if self.indexer:
            shape = self.indexer.shape
            rows |= {"indexer.q_proj": shape.heads * shape.size, "indexer.k_proj": shape.size}
        self.inputs = stack(source, *read_linears(source, block, rows, source.hidden_size))
        self.attn_output = source.matrix(f"{block}.attn_output", source.hidden_size, query_rows)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        projections = step.rows("projections", x.count, self.inputs.rows)
        linear(step, "qkv", x, self.inputs, epilogues.store(projections))
        selected = select_blocks(step, projections, self.indexer, _longest(step)) if self.indexer else None
        mixed = attend(step, projections, self.preparation, self.cache, self.scale, selected=selected)
        linear(step, "attention output", mixed, self.attn_output, into)


def _longest(step: Step) -> int:
    """A bound on the length of the step's sequences. Where one isn't deep, a chunk still may end past `SHALLOW`."""
    shape, context = step.shape, PAGE * step.layout.table_length
    return context if shape.prompts or shape.deep else min(SHALLOW + shape.rows, context)


def _read_indexer(source: Source, block: str, rope: Rope) -> Indexer | None:
    tokens = source.of_each_block("attention.compress_ratios")[source.blocks.index(block)]
    budget = source.size("attention.indexer.top_k")
    heads = source.size("attention.indexer.head_count", largest=32)
    size = source.size("attention.indexer.key_length", largest=MOST_QUERY_VALUES // heads // 8 * 8)
    if not tokens:
        return None
    require(0 < tokens <= min(budget, PAGE), f"its indexer has blocks of {tokens} tokens and a budget of {budget}")
    require(size % 2 == 0 and rope.dims <= size, f"RoPE turns {rope.dims} dimensions, and its indexer has {size}")
    require(not rope.has_long, "it has both an indexer and LongRoPE")

    shape, layout = IndexShape(heads, size, tokens, budget // tokens), source.layout.of(block)
    offset, layout.page = layout.page, layout.page + shape.page_bytes
    source.context.scratch_per_position = max(source.context.scratch_per_position, shape.scratch_per_position)
    query_norm, key_norm = (source.norm(f"{block}.indexer.{kind}_norm", size) for kind in "qk")
    return Indexer(shape, rope, query_norm, key_norm, offset)
