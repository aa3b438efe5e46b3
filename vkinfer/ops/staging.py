"""A linear layer's input, and the stages that put it into the form that a multiplying kernel reads."""

from collections.abc import Iterable
from dataclasses import dataclass

from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.formats import GROUP, Format
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step


@dataclass(frozen=True)
class Operand:
    """The form in which a kernel multiplies activations, such as floats or int8: a type of `operands.slang`."""

    slang_type: str
    pieces: int

    def for_weights(self, format: Format) -> str:
        """The type that multiplies weights of this format by activations that were staged as this one."""
        if self == GROUP_INT8:
            return f"GroupInt8Operand<{format.scales}, {str(format.mins).lower()}>"
        return self.slang_type


INT8, FLOAT = Operand("Int8Operand", 3), Operand("FloatOperand", 8)
GROUP_INT8, HALVES = Operand("GroupInt8Operand<1, false>", 3), Operand("HalfOperand", 5)
"""The operands for several tokens at once, where arithmetic counts for more than it does in a mat-vec."""


def operand_for(formats: Iterable[Format], capabilities: Capabilities) -> Operand:
    return INT8 if capabilities.int_dot and all(format.quantized for format in formats) else FLOAT


def staged_segments(capabilities: Capabilities) -> list[int]:
    """The lengths of segment that staging can normalize. A GPU gives a row at least 128 threads of 8 values."""
    return [] if capabilities.cpu else [8 << bits for bits in range(8)]


@dataclass(frozen=True)
class Order:
    """Where each row goes when an input is sorted by expert into `count` staged rows. See `order.slang`."""

    places: Buffer
    used: int
    copies: int
    count: int


@dataclass(frozen=True)
class Input:
    """A linear layer's input rows, with the norm to apply to them: the `Input` of `activations.slang`."""

    layer: str
    rows: Rows
    norm: Norm | None
    order: Order | None = None
    segment: int = 0
    """If it isn't 0, each run of so many columns has a norm of its own. It must be one of `staged_segments`."""

    @property
    def staged_rows(self) -> int:
        return self.order.count if self.order else self.rows.count

    @property
    def groups(self) -> int:
        return self.rows.stride // GROUP

    @property
    def constants(self) -> dict[str, Constant]:
        epsilon = self.norm.epsilon if self.norm else 0.0
        segment = {"NORM_SEGMENT": self.segment} if self.segment else {}
        return {"COLUMNS": self.rows.columns, "NORMALIZE": self.norm is not None, "EPSILON": epsilon, **segment}

    @property
    def arguments(self) -> tuple[Buffer, Buffer]:
        return self.rows.buffer, self.norm.weights if self.norm else self.rows.buffer

    def stage_operands(self, step: Step, operand: Operand) -> tuple[Buffer, Buffer]:
        """Stages the input in the form of an operand, and returns the staged rows and their factors."""
        size = self.staged_rows * self.groups * operand.pieces * 16
        return self._stage(step, "stage_operands", size, self.staged_rows, Operand=operand.slang_type)

    def stage_halves(self, step: Step, element: str, tile_tokens: int, fragment_order: bool) -> tuple[Buffer, Buffer]:
        """Stages the input as 16-bit floats.

        Returns the staged rows, with room for whole tiles of tokens, and their factors.
        """
        size = round_up(self.staged_rows, tile_tokens) * round_up(self.rows.columns, 128) * 2
        return self._stage(step, "stage_halves", size, self.staged_rows, Element=element, FRAGMENT_ORDER=fragment_order)

    def stage_bytes(self, step: Step, tile_tokens: int) -> tuple[Buffer, Buffer]:
        """Stages the input as bytes, and returns them and the scale of each 128, with room for whole tiles."""
        blocks = round_up(self.staged_rows, tile_tokens) * divide_up(self.rows.columns, 128)
        return self._stage(step, "stage_bytes", 128 * blocks, blocks)

    def _stage(self, step: Step, shader: str, size: int, scales: int, **constants: Constant) -> tuple[Buffer, Buffer]:
        staged, factors = step.scratch("staged", size), step.scratch("factors", 4 * scales)
        capabilities, columns = step.workspace.capabilities, self.rows.columns
        narrow = capabilities.narrow_subgroup_size
        on_gpu = 128 if columns <= 2048 else 256 if columns <= 8192 else 512
        threads = 64 if capabilities.cpu else step.threads(on_gpu, narrow)
        order = self.order or Order(step.batch, 0, 1, self.rows.count)
        each = max(order.used, 1)
        dispatch = Dispatch(
            kernel(
                shader, narrow, THREADS=threads, USED=order.used, COPIES=order.copies, **self.constants, **constants
            ),
            (each, self.rows.count * order.copies // each),  # one side of a grid may end at 65,535
            (step.batch, order.places, *self.arguments, Out(staged), Out(factors)),
        )
        step.add(f"{self.layer} input", dispatch, bytes=self.rows.buffer.size + size)
        return staged, factors
