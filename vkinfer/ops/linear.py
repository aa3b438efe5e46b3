"""A linear layer, with the RMS norm before it and an epilogue after it."""

from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.matmul import matmul
from vkinfer.ops.matvec import matvec
from vkinfer.ops.staging import Input, Norm
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix

__all__ = ["Norm", "linear"]


def linear(step: Step, name: str, x: Rows, matrix: Matrix, epilogue: Epilogue, norm: Norm | None = None) -> None:
    assert x.columns == matrix.columns
    dispatches = (matvec if x.count == 1 else matmul)(step, Input(name, x, norm), matrix, epilogue)
    formats = "+".join(dict.fromkeys(part.format.name for part in matrix.parts))
    step.add(f"{name} {formats}", *dispatches, bytes=matrix.bytes, flops=2 * x.count * matrix.rows * matrix.columns)
