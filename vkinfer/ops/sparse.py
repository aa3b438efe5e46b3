"""The indexer of sparse attention, which chooses the blocks of keys that each row attends to.

It is the lightning indexer of https://arxiv.org/abs/2512.02556, with one key for each block of tokens.
"""

from dataclasses import dataclass

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.batch import PAGE
from vkinfer.ops.heads import Rope
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step

MOST_QUERY_VALUES = 8192
"""How large a token's queries may be together, since they must fit in shared memory."""
_TILE_QUERIES = 16  # with two blocks each, a thread then has 32 sums


@dataclass(frozen=True)
class IndexShape:
    heads: int
    size: int
    block: int
    """The tokens in a block."""
    budget: int
    """How many whole blocks a row attends to."""

    @property
    def dims(self) -> int:
        return round_up(self.size, 8)

    @property
    def page_bytes(self) -> int:
        """What a layer keeps in each page: the keys of its tokens and of its blocks."""
        return 2 * self.dims * (PAGE + divide_up(PAGE, self.block))

    @property
    def dense_length(self) -> int:
        """The length of sequence up to which every row sees every key."""
        return (self.budget + 1) * self.block - 1

    @property
    def scratch_per_position(self) -> float:
        """The bytes of a row's scores and mask, for each position of the context."""
        return (4 + 1 / 8) / self.block

    @property
    def constants(self) -> dict[str, Constant]:
        return {"BLOCK": self.block, "BUDGET": self.budget}


@dataclass(frozen=True)
class Indexer:
    """A layer's indexer. Its keys begin `offset` bytes into each page."""

    shape: IndexShape
    rope: Rope
    query_norm: Norm
    key_norm: Norm
    offset: int


@dataclass(frozen=True)
class SelectedBlocks:
    """The blocks that each row attends to, as in `sparse.slang`."""

    buffer: Buffer
    constants: dict[str, Constant]


def select_blocks(step: Step, projections: Rows, indexer: Indexer, longest: int) -> SelectedBlocks | None:
    """Keeps the batch's keys for the indexer, and chooses each row's blocks.

    Each row of `projections` ends in the indexer's queries and key. No sequence of the step is longer than `longest`.
    If that is within the budget there is nothing to choose, and the result is None.
    """
    shape, rows = indexer.shape, projections.count
    queries = step.scratch("index queries", 4 * rows * shape.heads * shape.dims)
    _prepare(step, projections, indexer, queries)
    if longest <= shape.dense_length:
        return None

    stride = round_up(longest // shape.block + 1, 32)
    scores = step.scratch("index scores", 4 * rows * stride)
    _score(step, indexer, queries, scores, stride)
    selected = step.scratch("selected blocks", 4 * rows * (shape.budget + 1 + stride // 32))
    threads = max(step.threads(256), 64)
    modes = {"BITS": threads.bit_length() - 1, "PROMPTS": step.shape.prompts > 0}
    variant = kernel("select_blocks", THREADS=threads, **shape.constants, **modes)
    step.add(
        "select blocks", Dispatch(variant, (rows,), (step.batch, step.part("rows"), scores, Out(selected), stride))
    )
    return SelectedBlocks(selected, shape.constants)


def _prepare(step: Step, projections: Rows, indexer: Indexer, queries: Buffer) -> None:
    """Pages are reached through tables, so barriers can't be derived from them. They follow from `queries`."""
    shape = indexer.shape
    variant = kernel(
        "index_prepare",
        step.workspace.capabilities.narrow_subgroup_size,
        THREADS=step.threads(64),
        **shape.constants,
        HEADS=shape.heads,
        HEAD=shape.size,
        STRIDE=projections.stride,
        QUERIES_AT=projections.columns - (shape.heads + 1) * shape.size,
        EPSILON=indexer.query_norm.epsilon,
        ROTARY=indexer.rope.dims,
        ROTARY_GAIN=indexer.rope.gain,
        **(step.layout.pictures.constants() if step.layout.pictures else {}),
    )
    weights = indexer.rope.turns, indexer.query_norm.weights, indexer.key_norm.weights
    batch = step.part("rows"), step.part("pictures"), *step.page_tables(offset=indexer.offset)
    arguments = *batch, projections.buffer, *weights, Out(queries)
    step.add("index prepare", Dispatch(variant, (shape.heads + 1, projections.count), arguments), bytes=queries.size)


def _score(step: Step, indexer: Indexer, queries: Buffer, scores: Buffer, stride: int) -> None:
    """One dispatch serves the prompts, and one the other rows."""
    shape, rows, prompts = indexer.shape, step.shape.rows, step.shape.prompts
    inputs = *map(step.part, ("batch", "rows", "chunks")), *step.page_tables(offset=indexer.offset), queries

    def dispatch(tile: int, tiles: int, share: int, threads: int, of_prompts: bool) -> Dispatch:
        # The grid is recorded for any depth, so it is only as wide as fills the GPU, and its workgroups loop.
        filling = max(divide_up(8 * step.workspace.capabilities.cores, tiles), stride // 4096)
        workgroups = min(divide_up(stride, threads * share), filling)
        sizes = {"THREADS": threads, "HEADS": shape.heads, "HEAD": shape.size, "TILE": tile, "SHARE": share}
        variant = kernel(
            "index_scores",
            step.workspace.capabilities.narrow_subgroup_size,
            **shape.constants,
            **sizes,
            PROMPTS=of_prompts,
        )
        return Dispatch(variant, (workgroups, tiles), (*inputs, Out(scores), stride, workgroups))

    dispatches = []
    if prompts:
        tile = max(min(_TILE_QUERIES // shape.heads, MOST_QUERY_VALUES // (shape.heads * shape.dims)), 1)
        dispatches.append(dispatch(tile, divide_up(rows, tile) + prompts - 1, 2, step.threads(128), True))
    if step.shape.split_rows:
        dispatches.append(dispatch(1, step.shape.split_rows, 1, step.threads(64), False))
    values = (step.depth + rows // 2) // shape.block * shape.dims
    flops, size = 2 * rows * shape.heads * values, 2 * values * max(step.shape.split_rows, 1)
    step.add("index scores", *dispatches, bytes=size, flops=flops)
