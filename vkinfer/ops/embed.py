"""The two ends of a pass: from tokens to rows, and from all rows to those whose logits are wanted."""

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.formats import GROUP
from vkinfer.ops.rotate import rotate_back
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix


def embed(step: Step, table: Matrix, scale: float = 1, name: str = "residual", note: bool = True) -> Rows:
    """Looks up each token's embedding.

    With `note`, each token's id is also written to its page, for the sampler's penalties.
    """
    rows = _look_up(step, table, step.rows(name, step.shape.rows, table.columns), scale, NOTES=note, POSITIONS=False)
    if rotation := table.parts[0].rotation:
        rotate_back(step, rows, rotation)
    return rows


def note_tokens(step: Step) -> None:
    """Writes each token's id to its page, on a device that samples but doesn't embed."""
    threads, arguments = step.threads(128), (step.batch, step.part("rows"), step.last_sampled, *step.page_tables())
    groups = (divide_up(step.shape.rows, threads),)
    step.add("note tokens", Dispatch(kernel("note_tokens", THREADS=threads), groups, arguments))


def add_positions(step: Step, table: Matrix, rows: Rows) -> None:
    _look_up(step, table, rows, 1, NOTES=False, POSITIONS=True)


def _look_up(step: Step, table: Matrix, rows: Rows, scale: float, **modes: bool) -> Rows:
    threads, batch = step.threads(128), (step.part("rows"), step.last_sampled, *step.page_tables())
    dispatches = [
        Dispatch(
            kernel("embed", THREADS=threads, Weights=part.format.name, WIDTH=table.columns, **modes),
            (divide_up(rows.stride // GROUP, threads), rows.count),
            (*batch, part.buffer, Out(rows.buffer), part.first, part.rows, float(scale)),
        )
        for part in table.parts
    ]
    step.add("embed", *dispatches, bytes=rows.buffer.size)
    return rows


def output_rows(step: Step, rows: Rows, name: str = "output rows") -> Rows:
    """Gathers the batch's rows that get logits. From here on, the step works on those alone."""
    if not (step.shape.prompts and step.shape.sampled):
        return rows
    step.narrowed = True
    wanted, threads = step.rows(name, step.shape.outputs, rows.columns), step.threads(128)
    arguments = (step.batch, step.part("output rows"), rows.buffer, Out(wanted.buffer), rows.stride)
    groups = divide_up(rows.stride, threads), wanted.count
    step.add("gather rows", Dispatch(kernel("gather_rows", THREADS=threads), groups, arguments))
    return wanted
