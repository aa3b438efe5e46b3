"""What a linear layer does with its results: the types of `epilogues.slang`, with their arguments."""

from dataclasses import dataclass
from enum import StrEnum

from vkinfer.gpu.commands import Argument, Out
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.step import Rows


class Activation(StrEnum):
    """An activation function, by the name of its type in `nonlinear.slang`."""

    SILU = "Silu"
    GELU = "Gelu"
    EXACT_GELU = "ExactGelu"
    CLAMPED_SILU = "ClampedSilu"
    SQUARED_RELU = "SquaredRelu"


@dataclass(frozen=True)
class Epilogue:
    slang_type: str
    arguments: tuple[Argument, ...]
    sums: Rows | None = None
    """The rows to which it adds the results, if it does nothing else."""

    def after(self, first: str, values: Buffer | None, *others: Buffer, sizes: tuple[int, ...] = ()) -> "Epilogue":
        """This epilogue, wrapped in a type that first applies `values`, such as biases, if there are any."""
        if values is None:
            return self
        return Epilogue(
            f"{first}<{', '.join(map(str, (self.slang_type, *sizes)))}>", (values, *others, *self.arguments)
        )


def store(y: Rows) -> Epilogue:
    return Epilogue(f"Store<{y.stride}>", (Out(y.buffer),))


def accumulate(y: Rows) -> Epilogue:
    return Epilogue(f"Accumulate<{y.stride}>", (Out(y.buffer),), y)


def activate(y: Rows, activation: Activation, weights: Buffer | None = None) -> Epilogue:
    """activation(result), times each row's weight."""
    parameters = f"{activation}, {y.stride}, {str(weights is not None).lower()}"
    return Epilogue(f"Activate<{parameters}>", (Out(y.buffer), weights or y.buffer))


def plus(others: Rows, then: Epilogue, gates: Rows | None = None) -> Epilogue:
    """Adds other rows to the results first, each times the sigmoid of the last column of its `gates`, if given."""
    if gates is None:
        return then.after("Plus", others.buffer, others.buffer, sizes=(others.stride, 0))
    last_column = gates.buffer.part(4 * (gates.columns - 1))
    return then.after("Plus", others.buffer, last_column, sizes=(others.stride, gates.stride))


def softcap(y: Rows, cap: float) -> Epilogue:
    return Epilogue(f"Softcap<{y.stride}>", (Out(y.buffer), cap))


def gated(y: Rows, activation: Activation, values: Rows | None = None, weights: Buffer | None = None) -> Epilogue:
    """activation(gate) * value, times each row's weight. Without `values`, results alternate between the two."""
    parameters = f"{activation}, {y.stride}, {str(weights is not None).lower()}"
    arguments = (Out(y.buffer), weights or y.buffer)
    if values is None:
        return Epilogue(f"GatedPairs<{parameters}>", arguments)
    return Epilogue(f"Gates<{parameters}, {values.stride}>", (*arguments, values.buffer))
