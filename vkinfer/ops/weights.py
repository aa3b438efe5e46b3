"""Weights on the device, and getting them there from a file's tensors."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkinfer.errors import VkinferError
from vkinfer.files.gguf import Tensor
from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.device import Device
from vkinfer.gpu.kernel import Kernel, kernel
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.transfer import SLOT_BYTES, Uploader
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.codebooks import grid_words
from vkinfer.ops.formats import FORMATS, GROUP, Format
from vkinfer.progress import Progress, silent

_PART_BYTES = 1 << 30
_REPACK_THREADS = 128

Vector = Buffer


@dataclass(frozen=True)
class Part:
    """Consecutive rows in one format and one buffer."""

    format: Format
    first: int
    rows: int
    buffer: Buffer


@dataclass(frozen=True)
class Matrix:
    parts: tuple[Part, ...]
    columns: int

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def bytes(self) -> int:
        return sum(part.buffer.size for part in self.parts)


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

    def __init__(self, device: Device, arena: Arena) -> None:
        self._device, self._arena = device, arena
        self._part_bytes = min(_PART_BYTES, device.description.max_allocation)
        self._placements: list[_Placement] = []
        self._arrays: list[tuple[NDArray[Any], Buffer]] = []
        self._codebooks: dict[Format, Buffer] = {}

    def stacked(self, *tensors: Tensor) -> Matrix:
        """One matrix with the rows of each tensor in turn, so that one dispatch serves them all."""
        parts: list[Part] = []
        for _, run in groupby(tensors, key=lambda tensor: tensor.type):
            parts += self._place(list(run), sum(part.rows for part in parts), alternate=False)
        return Matrix(tuple(parts), tensors[0].shape[-1])

    def interleaved(self, even: Tensor, odd: Tensor) -> Matrix:
        """One matrix whose rows alternate between two tensors of one shape and type."""
        return Matrix(tuple(self._place([even, odd], 0, alternate=True)), even.shape[-1])

    def array(self, values: NDArray[np.float32] | NDArray[np.uint32]) -> Vector:
        """A vector, padded with zeros to whole groups."""
        padded = np.zeros(round_up(values.size, GROUP), values.dtype)
        padded[: values.size] = values
        self._arrays.append((padded, self._arena.allocate(padded.nbytes)))
        return self._arrays[-1][1]

    def upload(self, progress: Progress = silent) -> None:
        self._device.pipelines.build((placement.kernel for placement in self._placements), progress)
        done, total = 0, sum(placement.source.size for placement in self._placements)
        with closing(Uploader(self._device)) as uploader:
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

    def _place(self, tensors: Sequence[Tensor], first: int, alternate: bool) -> list[Part]:
        """Parts for tensors of one type. They are cut only where one buffer can't hold them."""
        format, columns = format_of(tensors[0]), tensors[0].shape[-1]
        if format.has_codebook and format not in self._codebooks:
            self._codebooks[format] = self.array(grid_words(format.name))
        row_bytes, codebook = format.row_bytes(columns), self._codebooks.get(format)
        sources = [tensor.data.reshape(tensor.shape[0], -1) for tensor in tensors]
        total, most = sum(map(len, sources)), self._part_bytes // row_bytes // 2 * 2
        step = len(sources) if alternate else 1
        parts = []
        for start in range(0, total, most):
            end = min(start + most, total)
            buffer = self._arena.allocate((end - start) * row_bytes)
            parts.append(Part(format, first + start, end - start, buffer))
            for index, source in enumerate(sources):
                origin = index if alternate else sum(map(len, sources[:index]))  # where its row 0 is
                low, high = (max(0, divide_up(edge - origin, step)) for edge in (start, end))
                if len(rows := source[low:high]):
                    target = buffer.part((origin + low * step - start) * row_bytes)
                    self._placements.append(_Placement(rows, format, columns, target, step, codebook))
        return parts


def format_of(tensor: Tensor) -> Format:
    if tensor.type.name not in FORMATS:
        raise VkinferError(
            f"The tensor {tensor.name!r} is of type {tensor.type.name}, which vkinfer can't run. "
            f"Use a file with only these types: {', '.join(FORMATS)}."
        )
    return FORMATS[tensor.type.name]
