"""The recurrent layer of Qwen3.5: a gated delta net."""

from dataclasses import dataclass

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, power_of_two_from, round_up
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Allocate, Use

_MOST_LANES = 8


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key: int
    value: int
    taps: int

    @property
    def channels(self) -> int:
        """Those that are convolved."""
        return 2 * self.key_heads * self.key + self.value_heads * self.value

    @property
    def padded_value(self) -> int:
        return max(power_of_two_from(self.value), 32)


class DeltaState:
    """A `LayerState`. It has no past: each token changes it for good."""

    def __init__(self, allocate: Allocate, shape: DeltaShape) -> None:
        self.shape = shape
        key, value = round_up(shape.key, 4 * _MOST_LANES), shape.padded_value
        self.matrices = allocate(4 * shape.value_heads * key * value, Use.STATE)
        self.history = allocate(4 * shape.value_heads * shape.taps * (2 * key + value), Use.STATE)
        self.overwritten = [self.matrices, self.history]

    def bytes(self, ctx: int) -> int:
        return self.matrices.size + self.history.size

    def can_resume(self, position: int, end: int, reached: int) -> bool:
        return position == end


def delta_net(step: Step, projections: Rows, state: DeltaState, taps: Buffer, decays: Buffer, norm: Norm) -> Rows:
    """The arguments are laid out as `delta_net.slang` describes."""
    shape, capabilities = state.shape, step.workspace.capabilities
    lanes = min(_MOST_LANES, 2 * capabilities.max_threads // shape.padded_value)
    token_bytes = 4 * (8 * lanes * divide_up(shape.key, 4 * lanes) + shape.padded_value)
    threads = lanes * shape.padded_value // 2
    room = capabilities.shared_memory - (16 * threads if capabilities.subgroup_size < 32 else 0)
    chunk = next(
        size for size in (16, 8, 4, 2, 1) if size == 1 or (size <= step.count and size * (token_bytes + 32) <= room)
    )
    output = step.rows("attention", step.count, shape.value_heads * shape.value)
    variant = kernel(
        "delta_net",
        THREADS=threads,
        KEY_HEADS=shape.key_heads,
        VALUE_HEADS=shape.value_heads,
        KEY=shape.key,
        VALUE=shape.value,
        TAPS=shape.taps,
        EPSILON=norm.epsilon,
        LANES=lanes,
        CHUNK=chunk,
    )
    written = Out(state.matrices), Out(state.history), Out(output.buffer)
    arguments = (step.batch, projections.buffer, taps, decays, norm.weights, *written)
    step.add(
        "delta net",
        Dispatch(variant, (shape.value_heads,), arguments),
        bytes=2 * state.matrices.size + projections.buffer.size,
        flops=7 * step.count * shape.value_heads * shape.key * shape.value,
    )
    return output
