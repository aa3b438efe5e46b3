"""The shapes of step that are recorded. There are few, because each has its own tiles, and so kernels to compile."""

from collections.abc import Iterable, Iterator

from vkinfer.engine.scheduler import Batch, Limits
from vkinfer.ops.attention import SHALLOW
from vkinfer.ops.batch import StepShape

DECODE_ROWS = (1, 4, 8, 16, 32, 64, 128, 256)
PREFILL_ROWS = (32, 128, 256, 512, 1024, 2048, 4096)
"""The last size is only for models whose experts cross the bus once in each step."""
MOST_DRAFTS = 15
"""The most draft tokens of one sequence in one step."""
_LEAST_OUTPUTS = 1 + MOST_DRAFTS
MOST_PARALLEL = DECODE_ROWS[-1]
MOST_PROMPTS = 32
_MIXED_OUTPUTS = (32, 128, 256)  # beside a prompt, spare rows of logits cost little


def at_least(count: int, sizes: Iterable[int]) -> int:
    return next(size for size in sizes if size >= count)


def shape_of(batch: Batch, limits: Limits) -> StepShape:
    """The smallest shape of step that holds the batch."""
    decodes, rows = len(batch.decodes), sum(len(work.tokens) for work in (*batch.decodes, *batch.prompts))
    if not batch.prompts:
        deep = max(work.start for work in batch.decodes) >= SHALLOW
        return verify_shape(rows, deep) if rows > decodes else decode_shape(decodes, deep)
    if not decodes and len(batch.prompts) == 1:
        return prefill_shape(rows)
    return mixed_shape(rows, decodes + sum(work.samples for work in batch.prompts), limits)


def decode_shape(sequences: int, deep: bool) -> StepShape:
    rows = at_least(sequences, DECODE_ROWS)
    return StepShape(rows, decodes=rows, outputs=rows, deep=deep)


def verify_shape(rows: int, deep: bool) -> StepShape:
    rows = at_least(rows, DECODE_ROWS)
    return StepShape(rows, outputs=rows, deep=deep)


def most_outputs(parallel: int) -> int:
    """The rows of logits that there is memory for: three draft tokens a sequence, while more rows cost little."""
    return at_least(max(_LEAST_OUTPUTS, min(4 * parallel, 64), parallel), DECODE_ROWS)


def prefill_shape(rows: int) -> StepShape:
    """The shape of a step for a lone prompt.

    Even one row takes prefill's kernels, so that its result doesn't depend on how much was cached.
    """
    return StepShape(at_least(rows, PREFILL_ROWS), prompts=1)


def mixed_shape(rows: int, outputs: int, limits: Limits) -> StepShape:
    outputs = min(at_least(outputs, _MIXED_OUTPUTS), at_least(limits.parallel, DECODE_ROWS))
    return StepShape(at_least(max(rows, outputs), PREFILL_ROWS), outputs, limits.prompts, outputs, deep=True)


def scoring_shape(limits: Limits) -> StepShape:
    """The shape of a step for a prompt whose rows all get logits.

    It has as many of those as the plan has memory for.
    """
    if limits.parallel >= _LEAST_OUTPUTS:
        return mixed_shape(1, limits.parallel, limits)
    return StepShape(PREFILL_ROWS[0], prompts=1, outputs=_LEAST_OUTPUTS)


def all_shapes(limits: Limits, ctx: int, speculate: bool) -> Iterator[StepShape]:
    """Every shape that a request can take, some more than once."""
    yield scoring_shape(limits)
    most = at_least(limits.parallel, DECODE_ROWS)
    for deep in {False, ctx > SHALLOW}:
        yield from (decode_shape(count, deep) for count in DECODE_ROWS if count <= most)
        if speculate:
            yield from (verify_shape(rows, deep) for rows in DECODE_ROWS[1:] if rows <= most_outputs(limits.parallel))
    for rows in (rows for rows in PREFILL_ROWS if rows <= limits.rows):
        yield prefill_shape(rows)
        if limits.parallel > 1:
            yield from (mixed_shape(rows, min(count, limits.parallel, rows), limits) for count in _MIXED_OUTPUTS)
