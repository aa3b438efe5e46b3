"""The two ends of a pass: from tokens to rows, and from all rows to those whose logits are wanted."""

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.formats import GROUP
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix


def embed(step: Step, table: Matrix) -> Rows:
    rows, threads = step.rows("residual", step.count, table.columns), step.threads(128)
    dispatches = [
        Dispatch(
            kernel("embed", THREADS=threads, Weights=part.format.name, WIDTH=table.columns),
            (divide_up(rows.stride // GROUP, threads), step.count),
            (step.batch, step.tokens, part.buffer, Out(rows.buffer), part.first, part.rows),
        )
        for part in table.parts
    ]
    step.add("embed", *dispatches, bytes=rows.buffer.size)
    return rows


def wanted_rows(step: Step, rows: Rows) -> Rows:
    if step.every_row or rows.count == 1:
        return rows
    last, threads = step.rows("last row", 1, rows.columns), step.threads(128)
    arguments = (step.batch, rows.buffer, Out(last.buffer), rows.stride)
    step.add("last row", Dispatch(kernel("last_row", THREADS=threads), (divide_up(rows.stride, threads),), arguments))
    return last
