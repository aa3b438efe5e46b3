"""What an encoder does beyond a decoder's ops: it adds the embeddings of token types, and pools each text's rows."""

from enum import IntEnum

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Vector


class Pooling(IntEnum):
    """Which of a text's rows stand for it. The numbers are those of GGUF's `pooling_type`."""

    MEAN = 1
    FIRST = 2
    LAST = 3


def add_token_types(step: Step, table: Vector, x: Rows) -> None:
    """Adds to each row that of `table`, [2, stride], which its token's type chooses."""
    threads = step.threads(128)
    variant = kernel("token_types", THREADS=threads, STRIDE=x.stride)
    arguments = (step.batch, step.part("token types"), table, Out(x.buffer))
    groups = divide_up(x.stride // 4, threads), x.count
    step.add("token types", Dispatch(variant, groups, arguments), bytes=2 * x.buffer.size)


def pool(step: Step, x: Rows, pooling: Pooling) -> Rows:
    """Makes one row of each sequence's. From here on, the step works on those alone."""
    step.narrowed = True
    pooled, threads = step.rows("pooled", step.shape.outputs, x.columns), step.threads(128)
    modes = {"MEAN": pooling == Pooling.MEAN, "LAST": pooling == Pooling.LAST}
    variant = kernel("pool", THREADS=threads, STRIDE=x.stride, **modes)
    arguments = (step.batch, step.part("chunks"), x.buffer, Out(pooled.buffer))
    step.add("pool", Dispatch(variant, (x.stride // 32, pooled.count), arguments), bytes=x.buffer.size)
    return pooled
