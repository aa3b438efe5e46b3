"""Moving data to and from the device through host-visible staging memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkinfer.gpu.commands import Copy, Dispatch, Stage
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.program import Program, run_once
from vkinfer.gpu.workers import Workers

SLOT_BYTES = 32 << 20
_ALIGNMENT = 16
_OVERREAD = 16  # a kernel that converts unaligned data reads whole words past its end
_COPY_GRAIN = 4 << 20

Read = Callable[[NDArray[np.uint8], NDArray[np.uint8]], None]
"""Fills its first argument with the bytes of its second."""


@dataclass
class _Load:
    """What goes through a slot at one time."""

    used: int = 0
    sources: list[tuple[int, NDArray[np.uint8]]] = field(default_factory=list)
    commands: list[Copy | Dispatch] = field(default_factory=list)


@dataclass
class _Slot:
    """Staging memory, which threads fill and the GPU then drains."""

    staging: Buffer
    program: Program | None = None
    filling: Iterator[None] | None = None
    submission: int = 0


class Uploader:
    """Streams host arrays to the device through two slots: threads fill one while the GPU drains the other.

    The caller's thread gathers and records the next load meanwhile, so the threads never wait for it.

    Arrays are read as late as `flush`. Nothing is held on the host but the slots.
    """

    def __init__(self, device: Device, read: Read = np.copyto) -> None:
        self._device, self._read = device, read
        self._host, self._local = Arena(device, host=True), Arena(device)
        self._copiers = Workers()  # one core can't copy from the page cache as fast as the bus takes it
        self._load = _Load()
        self._slots: list[_Slot] = []
        try:
            self._slots = [_Slot(self._host.allocate(SLOT_BYTES)) for _ in range(2)]
            self._landing = self._local.allocate(SLOT_BYTES + _OVERREAD)
        except BaseException:
            self.close()
            raise

    def copy(self, array: NDArray[Any], target: Buffer) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, data.size, SLOT_BYTES):
            piece = data[start : start + SLOT_BYTES]
            landed = self._stage(piece)
            self._load.commands.append(Copy(landed, target.part(start, piece.size)))

    def convert(self, data: NDArray[np.uint8], conversion: Callable[[Buffer], Dispatch]) -> None:
        """Bring at most `SLOT_BYTES` to the device, and run there the kernel that `conversion` gives for them."""
        landed = self._stage(data)
        self._load.commands.append(conversion(landed))

    def flush(self) -> None:
        """Return when everything has arrived."""
        self._send()
        for slot in self._slots:
            self._drain(slot)
            self._free(slot)

    def close(self) -> None:
        self._copiers.close()
        self._device.finish()
        for slot in self._slots:
            if slot.program:
                slot.program.close()
        self._host.close()
        self._local.close()

    def _stage(self, data: NDArray[np.uint8]) -> Buffer:
        if self._load.used + data.size > SLOT_BYTES:
            self._send()
        load = self._load
        offset = load.used
        load.sources += [(offset + at, data[at : at + _COPY_GRAIN]) for at in range(0, data.size, _COPY_GRAIN)]
        load.used += -(-data.size // _ALIGNMENT) * _ALIGNMENT
        return self._landing.part(offset, data.size)

    def _send(self) -> None:
        """Starts to fill the older slot with the load that has been gathered, and to drain the other."""
        load, self._load = self._load, _Load()
        if not load.used:
            return
        slot, other = self._slots
        self._free(slot)
        staging = slot.staging.view()
        slot.filling = self._copiers.each(
            lambda job: self._read(staging[job[0] :][: job[1].size], job[1]), load.sources
        )
        self._drain(other)
        upload = Stage("upload", [Copy(slot.staging.part(0, load.used), self._landing)])
        slot.program = Program(self._device, [upload, Stage("place", load.commands)])
        self._slots.reverse()

    def _drain(self, slot: _Slot) -> None:
        """Gives a slot to the GPU, once it is full."""
        if slot.program and slot.filling:
            list(slot.filling)
            slot.filling, slot.submission = None, slot.program.submit()

    def _free(self, slot: _Slot) -> None:
        if program := slot.program:
            self._device.wait(slot.submission)
            slot.program = None
            program.close()


def download(device: Device, buffer: Buffer, after: Sequence[Stage] = ()) -> NDArray[np.uint8]:
    """A buffer's bytes, once these stages and all earlier work have run."""
    host = Arena(device, host=True)
    try:
        staging = host.allocate(buffer.size)
        run_once(device, [*after, Stage("download", [Copy(buffer, staging)])])
        return staging.view().copy()
    finally:
        host.close()
