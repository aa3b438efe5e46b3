"""Dividing stages among submissions, each so short that no watchdog resets the GPU and the desktop gets its turns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.commands import Command, Dispatch, Stage
from vkinfer.gpu.description import Description

_FLOPS_A_BYTE = 8  # the time to read one, at the least; memory that is ten times slower is still far from a watchdog
_BUS_BYTES = 1 << 30  # of host memory in a submission: 0.1 s over PCIe
_LONE_STAGE = 3  # times the usual work before a stage is cut, since cores stand idle at the end of each piece


class Piece(NamedTuple):
    """All of a stage, or some of its workgroups."""

    number: int
    """The stage's number in its program."""
    stage: Stage
    last: bool


def submissions(stages: Sequence[Stage], device: Description, capabilities: Capabilities) -> list[list[Piece]]:
    """Divides the stages among submissions, of which there is at least one."""
    divided: list[list[Piece]] = [[]]
    filled = 0.0
    for number, stage in enumerate(stages):
        share = _share(stage, device, capabilities)
        pieces = _cut(stage, math.ceil(share / _LONE_STAGE) if capabilities.slices else 1, capabilities.cores)
        for count, piece in enumerate(pieces, 1):
            filled += share / len(pieces)
            if filled > 1 and divided[-1]:
                divided.append([])
                filled = share / len(pieces)
            divided[-1].append(Piece(number, piece, count == len(pieces)))
    return divided


def _share(stage: Stage, device: Description, capabilities: Capabilities) -> float:
    """How much of a submission a stage fills."""
    share = max(stage.flops, _FLOPS_A_BYTE * stage.bytes) / capabilities.submission_flops
    if device.shares_host_memory or not (stage.bytes or stage.bus_bytes):
        return share
    hosted = sum(buffer.size for buffer in stage.accesses()[0] if buffer.block.mapped is not None)
    return max(share, (min(hosted, stage.bytes) + stage.bus_bytes) / _BUS_BYTES)


def _cut(stage: Stage, count: int, cores: int) -> list[Stage]:
    if count <= 1:
        return [stage]
    parts: list[Sequence[Command]] = [
        list(_slices(command, min(count, math.prod(command.groups) // cores)))  # fewer than cores take just as long
        if isinstance(command, Dispatch)
        else [command]
        for command in stage.commands
    ]
    return [Stage(stage.name, list(filter(None, commands))) for commands in zip_longest(*parts)] or [stage]


def _slices(dispatch: Dispatch, count: int) -> Iterator[Dispatch]:
    """Cuts a dispatch's grid of workgroups into at least `count` boxes, in the order in which a GPU would take them."""
    axes = [axis for axis, size in enumerate(dispatch.groups) if size > 1]
    if count <= 1 or not axes:
        yield dispatch
        return
    axis, kernel = axes[-1], replace(dispatch.kernel, sliced=True)
    cuts = min(count, size := dispatch.groups[axis])
    for start, end in pairwise(size * cut // cuts for cut in range(cuts + 1)):
        groups, first = list(dispatch.groups), list(dispatch.first)
        groups[axis], first[axis] = end - start, start
        part = replace(dispatch, kernel=kernel, groups=tuple(groups), first=tuple(first))
        yield from _slices(part, math.ceil(count / cuts))
