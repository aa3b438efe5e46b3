"""The recurrent layer of Qwen3.5: a gated delta net."""

from dataclasses import dataclass, replace

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Allocate, Use

_THREADS, _LANES = 128, 8
_STRIP = 2 * _THREADS // _LANES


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
    def padded_key(self) -> int:
        return round_up(self.key, 4 * _LANES)

    @property
    def strip_channels(self) -> int:
        return 2 * self.padded_key + _STRIP


class DeltaState:
    """A `LayerState`. It has no past: each token changes it for good."""

    def __init__(self, allocate: Allocate, shape: DeltaShape) -> None:
        self.shape = shape
        strips = shape.value_heads * divide_up(shape.value, _STRIP)
        self.matrices = allocate(4 * strips * shape.padded_key * _STRIP, Use.STATE)
        self.history = allocate(4 * strips * shape.taps * shape.strip_channels, Use.STATE)
        self.overwritten = [self.matrices, self.history]

    def bytes(self, ctx: int) -> int:
        return self.matrices.size + self.history.size

    def can_resume(self, position: int, end: int, reached: int) -> bool:
        return position == end


def delta_net(step: Step, projections: Rows, state: DeltaState, taps: Buffer, decays: Buffer, norm: Norm) -> Rows:
    """The arguments are laid out as `delta_net.slang` describes."""
    shape = state.shape
    room = (step.workspace.capabilities.shared_memory - 16 * _THREADS) // (4 * shape.strip_channels + 32)
    chunk = next(size for size in (16, 8, 4, 2, 1) if size <= min(step.count, room))
    output = step.rows("attention", step.count, shape.value_heads * shape.value)
    variant = kernel(
        "delta_net",
        THREADS=_THREADS,
        KEY_HEADS=shape.key_heads,
        VALUE_HEADS=shape.value_heads,
        KEY=shape.key,
        VALUE=shape.value,
        TAPS=shape.taps,
        LANES=_LANES,
        CHUNK=chunk,
    )
    written = Out(state.matrices), Out(state.history), Out(output.buffer)
    arguments = (step.batch, projections.buffer, taps, decays, *written)
    step.add(
        "delta net",
        Dispatch(variant, (divide_up(shape.value, _STRIP), shape.value_heads), arguments),
        bytes=2 * state.matrices.size + projections.buffer.size,
        flops=7 * step.count * shape.value_heads * shape.key * shape.value,
    )
    gates = replace(projections, buffer=projections.buffer.part(4 * shape.channels))
    normalize(step, output, norm, output, segments=shape.value_heads, gates=gates)
    return output
