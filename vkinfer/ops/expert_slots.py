"""Where the expert cache's slots lie in the scratch memory, and which of them a step's own needs take away.

Steps take scratch memory from its start, and slots are laid out from its end, so that a small step leaves them all.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from vkinfer.gpu.memory import Arena, Buffer, padded_size
from vkinfer.ops.weights import Experts

UNIT = padded_size(1)
"""Positions count so many bytes, which makes them fit 32 bits."""


class Room(NamedTuple):
    """Memory for one expert. It takes the positions from `start` to `end`."""

    address: int
    start: int
    end: int


def slot_bytes(matrices: Sequence[Experts]) -> int:
    return sum(padded_size(matrix.bytes_each) for matrix in matrices)


def borrow(scratch: Arena, size: int, part_bytes: int) -> list[Buffer]:
    """The first bytes that a new arena will hand out, in a buffer for each of its blocks."""
    size, part_bytes = size // UNIT * UNIT, part_bytes // UNIT * UNIT
    buffers = [scratch.allocate(min(part_bytes, size - start)) for start in range(0, size, part_bytes)]
    scratch.rewind()
    return buffers


class SlotMemory:
    """Buffers that count as one run of positions."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        starts = accumulate((buffer.size // UNIT for buffer in buffers), initial=0)
        self._buffers = list(zip(buffers, starts, strict=False))

    def slots(self, sizes: Sequence[int], counts: Sequence[int]) -> list[list[Room]]:
        """Deals slots to the layers in turn. Each has its size of slot, and needs no more than its count of experts."""
        dealt: list[list[Room]] = [[] for _ in sizes]
        turns = [layer for slot in range(max(counts)) for layer, count in enumerate(counts) if slot < count][::-1]
        for buffer, start in reversed(self._buffers):
            free = buffer.size
            while turns and sizes[turns[-1]] <= free:
                layer = turns.pop()
                free -= sizes[layer]
                dealt[layer].append(_room(buffer, start, free, sizes[layer]))
        return dealt

    def cells(self, size: int) -> Iterator[Room]:
        """The same memory from its start, in rooms of one size, of which staging areas are made."""
        for buffer, start in self._buffers:
            yield from (_room(buffer, start, offset, size) for offset in range(0, buffer.size - size + 1, size))

    def extent(self, used: Iterable[Buffer]) -> int:
        """The position from which on none of these buffers lies."""
        ends = (
            start + padded_size(min(each.offset + each.size - buffer.offset, buffer.size)) // UNIT
            for each in used
            for buffer, start in self._buffers
            if each.overlaps(buffer)
        )
        return max(ends, default=0)


def _room(buffer: Buffer, start: int, offset: int, size: int) -> Room:
    return Room(buffer.address + offset, start + offset // UNIT, start + (offset + size) // UNIT)
