"""Weights on the device, and getting them there from a file's tensors."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkinfer.errors import VkinferError
from vkinfer.files.gguf import Tensor
from vkinfer.files.hadamard import Hadamard
from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.device import Device
from vkinfer.gpu.kernel import Kernel, kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.gpu.transfer import SLOT_BYTES, Read, Uploader
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.codebooks import grid_words
from vkinfer.ops.formats import FORMATS, GROUP, Format
from vkinfer.progress import Progress, silent

PART_BYTES = 1 << 30
_REPACK_THREADS = 128

Vector = Buffer


class Use(Enum):
    """What memory is for. Where it is short, the first three move to the host, in this order."""

    LOOKUP = auto()
    """Embeddings, of which a token reads one row."""
    EXPERTS = auto()
    MATRIX = auto()
    VECTOR = auto()


Allocate = Callable[[int, Use], Buffer]


@dataclass(frozen=True)
class Rotation:
    """The basis in which some rows are stored, into which their input has to be taken."""

    hadamard: Hadamard
    signs: Vector


@dataclass(frozen=True)
class Part:
    """Consecutive rows in one format, one basis and one buffer."""

    format: Format
    first: int
    rows: int
    buffer: Buffer
    rotation: Rotation | None = None


@dataclass(frozen=True)
class LowRank:
    """LoRA's addition to a linear layer: `up(down(x))`."""

    down: "Matrix"
    up: "Matrix"


@dataclass(frozen=True)
class Matrix:
    """A linear layer gives `scales * (x @ weights) + bias`, plus what its adapter gives."""

    parts: tuple[Part, ...]
    columns: int
    bias: Vector | None = None
    scales: Vector | None = None
    adapter: LowRank | None = None

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def bytes(self) -> int:
        return sum(part.buffer.size for part in self.parts)


@dataclass(frozen=True)
class Experts:
    """Matrices of one shape and format: `Experts` of `experts.slang`."""

    format: Format
    rows: int
    columns: int
    address: Buffer
    per_buffer: int
    parts: tuple[Buffer, ...]
    biases: Vector | None = None
    scales: Vector | None = None
    """For each expert, the scale of its even rows and that of its odd ones."""
    rotation: Rotation | None = None

    @property
    def parameters(self) -> str:
        return f"{self.rows}, {self.per_buffer}"

    @property
    def bytes_each(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)

    @property
    def count(self) -> int:
        return sum(part.size for part in self.parts) // self.bytes_each

    def addresses(self) -> list[int]:
        return [part.address + offset for part in self.parts for offset in range(0, part.size, self.bytes_each)]


@dataclass(frozen=True)
class _Placement:
    """Rows of a tensor, as [row, byte], that go to every `row_step`-th row of a buffer."""

    source: NDArray[np.uint8]
    format: Format
    columns: int
    target: Buffer
    row_step: int
    codebook: Buffer | None

    @property
    def kernel(self) -> Kernel:
        return kernel("repack", THREADS=_REPACK_THREADS, Weights=self.format.name)

    def dispatch(self, first: int, rows: int, landed: Buffer) -> Dispatch:
        target = self.target.part(first * self.row_step * self.format.row_bytes(self.columns))
        groups = divide_up(rows * divide_up(self.columns, GROUP), _REPACK_THREADS)
        codebook = self.codebook or landed  # a format that has none ignores the address
        arguments = (landed, Out(target), codebook, self.columns, rows, self.source.shape[1], self.row_step)
        return Dispatch(self.kernel, (groups,), arguments)


class WeightLoader:
    """Gives weights their places at once, and moves them there in `upload`: a bad file is refused before that."""

    def __init__(self, allocate: Allocate, part_bytes: int = PART_BYTES) -> None:
        self.allocate, self._part_bytes = allocate, part_bytes
        self._placements: list[_Placement] = []
        self._arrays: list[tuple[NDArray[Any], Buffer]] = []
        self._codebooks: dict[Format, Buffer] = {}
        self._rotations: dict[Hadamard, Rotation] = {}
        self._mixture: list[Experts] = []
        self.mixtures: list[list[Experts]] = []

    def stacked(self, *tensors: Tensor, use: Use = Use.MATRIX) -> Matrix:
        """One matrix with the rows of each tensor in turn, so that one dispatch serves them all."""
        parts: list[Part] = []
        for _, run in groupby(tensors, key=lambda tensor: (tensor.type, tensor.rotation)):
            first = sum(part.rows for part in parts)
            if first % 2:  # kernels finish rows in pairs
                raise VkinferError(
                    f"The tensors beside {tensors[0].name!r} differ in type and have odd numbers of rows."
                )
            parts += self._place([[tensor] for tensor in run], use, first)
        return Matrix(tuple(parts), tensors[0].shape[-1])

    def interleaved(self, even: Tensor, odd: Tensor) -> Matrix:
        """One matrix whose rows alternate between two tensors of one shape and type."""
        return Matrix(tuple(self._place([[even, odd]], Use.MATRIX)), even.shape[-1])

    def experts(self, runs: Sequence[Sequence[Tensor]], count: int) -> Experts:
        """`count` matrices, from the rows of each run in turn. A run's rows alternate between its tensors."""
        rows, columns = sum(math.prod(t.shape[:-1]) for run in runs for t in run) // count, runs[0][0].shape[-1]
        parts = self._place(runs, Use.EXPERTS, granule=rows)
        buffers = tuple(part.buffer for part in parts)
        address, per_buffer = buffers[0], 0
        if len(parts) > 1:
            address = self.array(np.array([buffer.address for buffer in buffers], np.uint64).view(np.uint32))
            per_buffer = parts[0].rows // rows
        experts = Experts(parts[0].format, rows, columns, address, per_buffer, buffers, rotation=parts[0].rotation)
        self._mixture.append(experts)
        return experts

    def end_mixture(self) -> None:
        """Notes that the experts which were placed since the last call are the matrices of one mixture."""
        if self._mixture:
            self.mixtures.append(self._mixture)
            self._mixture = []

    def array(self, values: NDArray[np.float32] | NDArray[np.uint32]) -> Vector:
        """Places a vector on the device, padded with zeros to whole groups."""
        padded = np.zeros(round_up(values.size, GROUP), values.dtype)
        padded[: values.size] = values.ravel()
        self._arrays.append((padded, self.allocate(padded.nbytes, Use.VECTOR)))
        return self._arrays[-1][1]

    def upload(self, device: Device, progress: Progress = silent, read: Read = np.copyto) -> None:
        device.pipelines.build((placement.kernel for placement in self._placements), progress)
        done, total = 0, sum(placement.source.size for placement in self._placements)
        with closing(Uploader(device, read)) as uploader:
            for array, buffer in self._arrays:
                uploader.copy(array, buffer)
            for placement in self._placements:
                # Half a slot at most, so that slots are well filled and a dispatch has few enough workgroups.
                rows = max(1, SLOT_BYTES // 2 // max(placement.source.shape[1], GROUP))
                for first in range(0, len(placement.source), rows):
                    progress("Loading weights", done, total)
                    piece = placement.source[first : first + rows]
                    uploader.convert(piece.reshape(-1), partial(placement.dispatch, first, len(piece)))
                    done += piece.size
            uploader.flush()
        progress("Loading weights", total, total)
        self._placements, self._arrays = [], []

    def _place(self, runs: Sequence[Sequence[Tensor]], use: Use, first: int = 0, granule: int = 2) -> list[Part]:
        """Parts for tensors of one type. They are cut, at multiples of `granule` rows, only where a buffer is full."""
        format, columns = format_of(runs[0][0]), runs[0][0].shape[-1]
        if format.has_codebook and format not in self._codebooks:
            self._codebooks[format] = self.array(grid_words(format.name))
        row_bytes, codebook = format.row_bytes(columns), self._codebooks.get(format)
        rotation = self._rotation([tensor for run in runs for tensor in run])
        sources, total = [], 0  # each with the place of its row 0, and the distance between its rows
        for run in runs:
            rows = math.prod(run[0].shape[:-1])
            sources += [(tensor.data.reshape(rows, -1), total + index, len(run)) for index, tensor in enumerate(run)]
            total += rows * len(run)

        parts, most = [], max(1, min(self._part_bytes, PART_BYTES) // row_bytes // granule) * granule
        for start in range(0, total, most):
            end = min(start + most, total)
            buffer = self.allocate((end - start) * row_bytes, use)
            parts.append(Part(format, first + start, end - start, buffer, rotation))
            for source, origin, step in sources:
                low, high = (max(0, divide_up(edge - origin, step)) for edge in (start, end))
                if len(inside := source[low:high]):
                    target = buffer.part((origin + low * step - start) * row_bytes)
                    self._placements.append(_Placement(inside, format, columns, target, step, codebook))
        return parts

    def _rotation(self, tensors: Sequence[Tensor]) -> Rotation | None:
        hadamard = tensors[0].rotation
        if other := next((tensor for tensor in tensors if tensor.rotation != hadamard), None):
            raise VkinferError(
                f"This model can't be run: only one of {tensors[0].name!r} and {other.name!r} has a Hadamard rotation."
            )
        if hadamard and hadamard not in self._rotations:
            signs = self.array(np.frombuffer(hadamard.signs, np.int8).astype(np.float32))
            self._rotations[hadamard] = Rotation(hadamard, signs)
        return self._rotations[hadamard] if hadamard else None


def format_of(tensor: Tensor) -> Format:
    if tensor.type.name not in FORMATS:
        raise VkinferError(
            f"The tensor {tensor.name!r} is of type {tensor.type.name}, which vkinfer can't run. "
            f"Use a file with only these types: {', '.join(FORMATS)}."
        )
    return FORMATS[tensor.type.name]
