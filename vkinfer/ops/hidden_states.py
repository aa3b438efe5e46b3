"""What a prediction head needs of a pass: each token's last hidden state. Rows must be whole groups wide."""

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.step import Rows, Step


def keep(step: Step, states: Rows) -> None:
    """Store each row at the second of its two addresses in the batch."""
    _transfer(step, "keep hidden states", states, recall=False)


def recall(step: Step, states: Rows) -> None:
    """Load each row from the first of its two addresses. A sequence's first row has no state before it, and gets 0."""
    _transfer(step, "recall hidden states", states, recall=True)


def concatenate(step: Step, left: Rows, right: Rows) -> Rows:
    """Each row of `left`, followed by as many columns from the start of that row of `right`."""
    assert left.stride == left.columns <= right.columns
    joined, threads = step.rows("joined", left.count, 2 * left.columns), step.threads(128)
    variant = kernel("concatenate", THREADS=threads, WIDTH=left.columns, RIGHT_STRIDE=right.stride)
    arguments = (step.batch, left.buffer, right.buffer, Out(joined.buffer))
    step.add("concatenate", Dispatch(variant, (divide_up(left.columns, threads), left.count), arguments))
    return joined


def _transfer(step: Step, name: str, states: Rows, recall: bool) -> None:
    assert states.columns == states.stride
    threads = step.threads(128)
    variant = kernel("hidden_states", THREADS=threads, WIDTH=states.columns, RECALL=recall)
    arguments = (step.part("rows"), step.part("hidden states"), Out(states.buffer))
    step.add(name, Dispatch(variant, (divide_up(states.columns // 2, threads), states.count), arguments))
