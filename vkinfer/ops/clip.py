"""A linear layer whose input and results are kept within bounds, as after quantization-aware training."""

from dataclasses import dataclass

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel, provide_type
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.linear import linear
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix, Vector

provide_type("Clipped", lambda: "import common.clipping;")


@dataclass(frozen=True)
class ClippedMatrix:
    """Each pair of bounds is a least and a greatest value, or None if there are none."""

    matrix: Matrix
    input_bounds: Vector | None
    output_bounds: Vector | None


def clipped_linear(step: Step, name: str, x: Rows, layer: ClippedMatrix, epilogue: Epilogue) -> None:
    if layer.input_bounds:
        source, x, threads = x, step.rows("clipped", x.count, x.columns), step.threads(64)
        arguments = step.batch, source.buffer, layer.input_bounds, Out(x.buffer), x.stride
        groups = divide_up(x.stride // 4, threads), x.count
        step.add("clip", Dispatch(kernel("clip", THREADS=threads), groups, arguments), bytes=2 * x.buffer.size)
    linear(step, name, x, layer.matrix, epilogue.after("Clipped", layer.output_bounds))
