"""The recurrent layer of Qwen's hybrid models: a gated delta net (https://arxiv.org/abs/2412.06464)."""

from dataclasses import dataclass, replace

from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.step import Rows, Step

_THREADS, _LANES = 128, 8
_STRIP = 2 * _THREADS // _LANES


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key: int
    value: int
    taps: int
    grouped: bool = False
    """Whether the value heads that share a key head are neighbours. Otherwise the key heads take turns."""
    sigmoid_gates: bool = False
    """Whether the sigmoids of the output gates multiply the result, rather than their SiLUs."""

    @property
    def channels(self) -> int:
        """How many channels are convolved: those of the queries, the keys and the values."""
        return 2 * self.key_heads * self.key + self.value_heads * self.value

    @property
    def padded_key(self) -> int:
        return round_up(self.key, 4 * _LANES)

    @property
    def strip_channels(self) -> int:
        return 2 * self.padded_key + _STRIP

    @property
    def strips(self) -> int:
        return self.value_heads * divide_up(self.value, _STRIP)

    @property
    def matrix_bytes(self) -> int:
        return 4 * self.strips * self.padded_key * _STRIP

    @property
    def state_bytes(self) -> int:
        """What a layer keeps of a sequence: its matrices, and then the convolution's last inputs."""
        return self.matrix_bytes + 4 * self.strips * self.taps * self.strip_channels


def delta_net(
    step: Step, projections: Rows, shape: DeltaShape, offset: int, taps: Buffer, decays: Buffer, norm: Norm
) -> Rows:
    """Adds a gated delta net to the step.

    The layer's part of each state is `offset` bytes in. The rest is laid out as `delta_net.slang` describes.
    """
    room = (step.workspace.capabilities.shared_memory - 16 * _THREADS) // (4 * shape.strip_channels + 32)
    chunk = next(size for size in (16, 8, 4, 2, 1) if size <= room)
    output = step.rows("attention", projections.count, shape.value_heads * shape.value)
    constants = {
        "THREADS": _THREADS,
        "KEY_HEADS": shape.key_heads,
        "VALUE_HEADS": shape.value_heads,
        "GROUPED": shape.grouped,
        "KEY": shape.key,
        "VALUE": shape.value,
        "TAPS": shape.taps,
        "LANES": _LANES,
    }
    batch, places = map(step.part, ("batch", "chunks", "states")), (offset // 4, (offset + shape.matrix_bytes) // 4)
    arguments: tuple[Argument, ...] = (*batch, projections.buffer, taps, decays, Out(output.buffer), *places)
    drafts = step.shape.verifies
    dispatches = [
        Dispatch(
            kernel(
                "delta_net", **constants, CHUNK=chunk if prompts and not drafts else 1, PROMPTS=prompts, DRAFTS=drafts
            ),
            (divide_up(shape.value, _STRIP), shape.value_heads, sequences),
            arguments,
        )
        for prompts, sequences in ((True, step.shape.prompts + step.shape.rows * drafts), (False, step.shape.decodes))
        if sequences
    ]
    step.add(
        "delta net",
        *dispatches,
        bytes=2 * shape.matrix_bytes * max(step.shape.split_rows, 1) + projections.buffer.size,
        flops=7 * projections.count * shape.value_heads * shape.key * shape.value,
    )
    gates = replace(projections, buffer=projections.buffer.part(4 * shape.channels))
    normalize(step, output, norm, output, segments=shape.value_heads, gates=gates, sigmoid_gates=shape.sigmoid_gates)
    return output
