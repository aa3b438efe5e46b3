"""The Hadamard rotation of activations, for matrices that are stored in a rotated basis (`files/hadamard.py`)."""

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Rotation


def rotated(
    step: Step, x: Rows, norm: Norm | None, rotation: Rotation | None, rows_each: int = 1
) -> tuple[Rows, Norm | None]:
    """A matrix's input in the matrix's basis, and the norm that is still to be applied to it.

    Each token has `rows_each` rows.
    """
    if rotation is None:
        return x, norm
    y = step.rows("rotated", x.count, x.columns)
    _transform(step, x, y, norm, rotation, rows_each, inverse=False)
    return y, None


def rotate_back(step: Step, rows: Rows, rotation: Rotation) -> None:
    """Takes rows of a rotated matrix, such as embeddings, to the usual basis, in place."""
    _transform(step, rows, rows, None, rotation, 1, inverse=True)


def _transform(
    step: Step, x: Rows, y: Rows, norm: Norm | None, rotation: Rotation, rows_each: int, inverse: bool
) -> None:
    block, (key_heads, value_heads) = rotation.hadamard.block, rotation.hadamard.regrouped_heads
    variant = kernel(
        "rotate",
        THREADS=step.threads(min(max(block // 2, 32), 256)),
        COLUMNS=x.columns,
        BLOCK=block,
        INVERSE=inverse,
        NORMALIZE=norm is not None,
        EPSILON=norm.epsilon if norm else 0.0,
        ROWS_EACH=rows_each,
        KEY_HEADS=key_heads,
        VALUE_HEADS=value_heads,
    )
    arguments = (step.batch, x.buffer, norm.weights if norm else rotation.signs, rotation.signs, Out(y.buffer))
    step.add("rotate", Dispatch(variant, (x.columns // block, x.count), arguments), bytes=2 * x.buffer.size)
