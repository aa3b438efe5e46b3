"""Work for the GPU as plain data, and the barriers that follow from what it reads and writes."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from vkinfer.gpu.kernel import Kernel
from vkinfer.gpu.memory import Buffer


@dataclass(frozen=True)
class Out:
    """Marks an argument that the kernel writes, and perhaps reads. A bare buffer is only read."""

    buffer: Buffer


Argument = Buffer | Out | int | float


@dataclass(frozen=True)
class Dispatch:
    kernel: Kernel
    groups: tuple[int, ...]
    arguments: Sequence[Argument]
    """The kernel's arguments, in the order of its push constants, which recording checks them against."""
    first: tuple[int, ...] = (0, 0, 0)
    """The number of the first workgroup, if this is a slice of a larger dispatch."""

    @property
    def format(self) -> str:
        """The arguments' types and padding, as a format of `struct`."""
        return _format(tuple(map(type, self.arguments)))

    def push_constants(self) -> bytes:
        plain = [argument.buffer if isinstance(argument, Out) else argument for argument in self.arguments]
        return struct.pack(self.format, *[value.address if isinstance(value, Buffer) else value for value in plain])


@cache
def _format(types: tuple[type, ...]) -> str:
    format = ""
    for kind in types:
        if issubclass(kind, Buffer | Out):
            format += "x" * (-struct.calcsize(format) % 8) + "Q"
        else:
            format += "f" if issubclass(kind, float) else "I"
    return format


@dataclass(frozen=True)
class Copy:
    source: Buffer
    target: Buffer

    @property
    def arguments(self) -> Sequence[Argument]:
        return self.source, Out(self.target)


@dataclass(frozen=True)
class Write:
    """Put up to 64 KiB, which travel inside the command buffer, at the start of a buffer."""

    data: bytes
    target: Buffer

    @property
    def arguments(self) -> Sequence[Argument]:
        return (Out(self.target),)


@dataclass(frozen=True)
class Clear:
    target: Buffer

    @property
    def arguments(self) -> Sequence[Argument]:
        return (Out(self.target),)


Command = Dispatch | Copy | Write | Clear


@dataclass(frozen=True)
class Stage:
    """Commands that may run side by side: where they write one buffer, they write different parts of it."""

    name: str
    commands: Sequence[Command]
    bytes: int = 0
    """The fewest bytes that the stage must move. With `flops`, it serves profiles and bounds a submission."""
    flops: int = 0
    bus_bytes: int = 0
    """The most bytes of host memory that it reads through tables of addresses, which its arguments don't show."""
    waits: bool = False
    signals: bool = False
    """A stage that waits follows the earlier ones that signal with no barrier, as `counters.slang` describes."""

    @property
    def kernels(self) -> list[Kernel]:
        return [command.kernel for command in self.commands if isinstance(command, Dispatch)]

    def accesses(self) -> tuple[list[Buffer], list[Buffer]]:
        """The buffers that it only reads, and those that it writes."""
        arguments = dict.fromkeys(argument for command in self.commands for argument in command.arguments)
        return [a for a in arguments if isinstance(a, Buffer)], [a.buffer for a in arguments if isinstance(a, Out)]


def barriers(stages: Iterable[Stage]) -> list[bool]:
    """For each stage, whether it must wait for those before it. A barrier drains the GPU, so none is spare."""
    needed = []
    running: list[tuple[list[Buffer], list[Buffer]]] = []  # the accesses of each stage since the last barrier
    silent = running.copy()  # of those that don't signal
    for stage in stages:
        reads, writes = accesses = stage.accesses()
        others = silent if stage.waits else running
        hazard = any(_overlap(reads + writes, written) or _overlap(writes, read) for read, written in others)
        needed.append(hazard)
        if hazard:
            running, silent = [], []
        running.append(accesses)
        if not stage.signals:
            silent.append(accesses)
    return needed


def _overlap(these: list[Buffer], those: list[Buffer]) -> bool:
    return any(this.overlaps(that) for this in these for that in those)
