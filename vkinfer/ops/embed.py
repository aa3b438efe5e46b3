"""The two ends of a pass: from tokens to rows, and from all rows to those whose logits are wanted."""

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.formats import GROUP
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix


def embed(step: Step, table: Matrix, scale: float = 1, name: str = "residual") -> Rows:
    return step.each_sequence(lambda one: _look_up(one, table, one.rows(name, one.count, table.columns), scale))


def add_positions(step: Step, table: Matrix, rows: Rows) -> None:
    step.each_sequence(lambda one: _look_up(one, table, one.own(rows), positions=True))


def _look_up(step: Step, table: Matrix, rows: Rows, scale: float = 1, positions: bool = False) -> Rows:
    threads = step.threads(128)
    dispatches = [
        Dispatch(
            kernel("embed", THREADS=threads, Weights=part.format.name, WIDTH=table.columns, POSITIONS=positions),
            (divide_up(rows.stride // GROUP, threads), step.count),
            (step.batch, step.tokens, part.buffer, Out(rows.buffer), part.first, part.rows, float(scale)),
        )
        for part in table.parts
    ]
    step.add("embed", *dispatches, bytes=rows.buffer.size)
    return rows


def wanted_rows(step: Step, rows: Rows, name: str = "last row") -> Rows:
    if step.every_row or rows.count == 1:
        return rows
    last, threads = step.rows(name, 1, rows.columns), step.threads(128)
    arguments = (step.batch, rows.buffer, Out(last.buffer), rows.stride)
    step.add("last row", Dispatch(kernel("last_row", THREADS=threads), (divide_up(rows.stride, threads),), arguments))
    return last
