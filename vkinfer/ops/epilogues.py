"""What a linear layer does with its results: the types of `epilogues.slang`, with their arguments."""

from dataclasses import dataclass

from vkinfer.gpu.commands import Argument, Out
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.step import Rows


@dataclass(frozen=True)
class Epilogue:
    slang_type: str
    arguments: tuple[Argument, ...]

    def after_bias(self, bias: Buffer | None) -> "Epilogue":
        return self if bias is None else Epilogue(f"Biased<{self.slang_type}>", (bias, *self.arguments))


def store(y: Rows) -> Epilogue:
    return _onto("Store", y)


def accumulate(y: Rows) -> Epilogue:
    return _onto("Accumulate", y)


def swiglu(y: Rows) -> Epilogue:
    """For a matrix whose rows alternate between gates and values."""
    return _onto("SwiGlu", y)


def gate_by(y: Rows) -> Epilogue:
    """For the values alone, where `y` holds the gates."""
    return _onto("GateBy", y)


def _onto(name: str, y: Rows) -> Epilogue:
    return Epilogue(f"{name}<{y.stride}>", (Out(y.buffer),))
