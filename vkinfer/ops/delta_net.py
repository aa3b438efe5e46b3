"""The recurrent layer of Qwen's hybrid models: a gated delta net (https://arxiv.org/abs/2412.06464)."""

from dataclasses import dataclass, replace
from enum import StrEnum

from vkinfer.gpu.commands import Argument, Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.convolution import sequences
from vkinfer.ops.fragments import WARP
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.workspace import Workspace

# As in `delta.slang`.
_STRIP, _LANES, _SPAN = 32, 8, 16
_THREADS = _STRIP // 2 * _LANES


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
    def can_be_chunked(self) -> bool:
        """Whether heads are whole strips, and so small that a warp's share of a matrix fits in its registers."""
        return (
            self.key % _STRIP == self.value % _STRIP == 0
            and self.key <= 128
            and self.value_heads <= 64 * self.key_heads
        )

    @property
    def chunk_bytes(self) -> int:
        """The keys, values and rates of a chunk of tokens: the `Inputs` of `delta.slang`."""
        return _SPAN * (2 * (self.key_heads * self.key + self.value_heads * self.value) + 8 * self.value_heads)

    @property
    def state_bytes(self) -> int:
        """What a layer keeps of a sequence: its matrices, the convolution's last inputs, and an unfinished chunk."""
        history = 4 * self.strips * (self.taps * self.strip_channels + 32)
        return self.matrix_bytes + history + self.chunk_bytes * self.can_be_chunked

    @property
    def constants(self) -> dict[str, Constant]:
        heads = {"KEY_HEADS": self.key_heads, "VALUE_HEADS": self.value_heads, "GROUPED": self.grouped}
        return {**heads, "KEY": self.key, "VALUE": self.value, "TAPS": self.taps}


class Reading(StrEnum):
    """How a delta net reads a prompt."""

    CHUNKS = "in chunks"
    TOKENS = "by tokens"


@dataclass(frozen=True)
class DeltaPrompts:
    """Which kernels read prompts. It holds for any number of tokens, so that a row's bits don't vary."""

    shape: DeltaShape

    def default(self, workspace: Workspace) -> Reading:
        return self.candidates(workspace)[0]

    def candidates(self, workspace: Workspace) -> list[Reading]:
        return [Reading.CHUNKS] * (self.shape.can_be_chunked and workspace.fragments is not None) + [Reading.TOKENS]


@dataclass(frozen=True)
class DeltaChunk:
    """How many of a prompt's tokens pass through `delta_net.slang` together. Each takes registers and shared memory."""

    shape: DeltaShape

    def default(self, workspace: Workspace) -> int:
        room = (workspace.capabilities.shared_memory - 16 * _THREADS) // (4 * self.shape.strip_channels + 32)
        return next(size for size in (16, 8, 4, 2, 1) if size <= room)

    def candidates(self, workspace: Workspace) -> list[int]:
        most = self.default(workspace)
        return [most, *(size for size in (8, 4) if size < most)]

    fallbacks = candidates


def delta_net(
    step: Step, projections: Rows, shape: DeltaShape, offset: int, taps: Buffer, decays: Buffer, norm: Norm
) -> Rows:
    """Adds a gated delta net to the step.

    The layer's part of each state is `offset` bytes in. The rest is laid out as `delta.slang` describes.
    """
    output = step.rows("attention", projections.count, shape.value_heads * shape.value)
    layer: tuple[Argument, ...] = (*sequences(step), projections.buffer, taps, decays, offset // 4)
    problem, strips = DeltaPrompts(shape), (divide_up(shape.value, _STRIP), shape.value_heads)
    pending = Reading.CHUNKS in problem.candidates(step.workspace)

    def by_tokens(count: int, chunk: int = 1, prompts: bool = True) -> Dispatch:
        modes = {"CHUNK": chunk, "PROMPTS": prompts, "DRAFTS": step.shape.verifies, "PENDING": pending}
        variant = kernel(
            "delta_net", step.workspace.capabilities.narrow_subgroup_size, THREADS=_THREADS, **shape.constants, **modes
        )
        return Dispatch(variant, (*strips, count), (Out(output.buffer), *layer))

    dispatches = []
    if step.shape.prompts and pending and step.choose("delta net", problem) == Reading.CHUNKS:
        prepared = _prepare_chunks(step, shape, layer)
        scan = kernel("delta_scan", THREADS=_STRIP // 16 * WARP, **shape.constants, **(step.workspace.fragments or {}))
        dispatches.append(Dispatch(scan, (*strips, step.shape.prompts), (Out(output.buffer), prepared, *layer)))
    elif step.shape.prompts:
        dispatches.append(by_tokens(step.shape.prompts, step.choose("delta net", chunk := DeltaChunk(shape))))
        step.note_kernels(chunk, [dispatches[0].kernel])
    if step.shape.split_rows:
        dispatches.append(by_tokens(step.shape.split_rows, prompts=step.shape.verifies))
    step.add(
        "delta net",
        *dispatches,
        bytes=2 * shape.matrix_bytes * max(step.shape.split_rows, 1) + projections.buffer.size,
        flops=7 * projections.count * shape.value_heads * shape.key * shape.value,
    )
    gates = replace(projections, buffer=projections.buffer.part(4 * shape.channels))
    normalize(step, output, norm, output, segments=shape.value_heads, gates=gates, sigmoid_gates=shape.sigmoid_gates)
    return output


def _prepare_chunks(step: Step, shape: DeltaShape, layer: tuple[Argument, ...]) -> Buffer:
    """Adds what needs no state, and returns a `Prepared` of `delta.slang` for each chunk."""
    chunks = (step.shape.rows + 2 * (_SPAN - 1) * step.shape.prompts) // _SPAN  # a prompt may begin and end inside one
    each = shape.chunk_bytes + 4 * _SPAN * (shape.key_heads * shape.key + shape.value_heads * (_SPAN + 2))
    prepared, variant = (
        step.scratch("delta chunks", chunks * each),
        kernel("delta_prepare", THREADS=_SPAN**2, **shape.constants),
    )
    dispatch = Dispatch(variant, (shape.key_heads, chunks), (Out(prepared), *layer))
    step.add("delta chunks", dispatch, bytes=prepared.size + 4 * step.shape.rows * shape.channels)
    return prepared
