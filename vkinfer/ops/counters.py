"""Counters in place of the barriers of a decode step, which lets each kernel start while the one before still runs.

Stages that a barrier would have kept apart are *waves*. Each wave has a counter, which starts as the number of
workgroups in the wave before. `counters.slang` has the kernels' part.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from vkinfer.errors import VkinferError
from vkinfer.gpu.commands import Command, Dispatch, Out, Stage, Write, barriers
from vkinfer.gpu.device import Device
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.pipelines import PUSH_CONSTANT_BYTES
from vkinfer.gpu.program import run_once
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.batch import StepShape
from vkinfer.ops.copies import copy_stage
from vkinfer.ops.workspace import Workspace

POLLS = 1 << 15
"""How often a workgroup looks at its counter before it gives up. That takes something like 10 ms."""
_SHORTEST_CHAIN = 5  # waves; Qwen4's chains of three and four were slower than barriers
_MOST_ROWS, _MOST_MIXTURE_ROWS = 16, 32  # a mixture has more short stages; larger dense steps gained nothing
_THREADS = 128
_SPACING = 128  # bytes from one counter to the next


class WaitRanOut(VkinferError):
    """A kernel went on without its input. The steps on their way are wrong, and so is all that they have cached."""

    def __init__(self) -> None:
        super().__init__("A kernel waited too long for the one before it. Try again with VKINFER_DISABLE=counters.")


@dataclass(frozen=True)
class CounterChoice:
    """Whether a model's steps of a few rows have counters."""

    weight_bytes: int
    deep: bool
    rows: int

    @staticmethod
    def of(shape: StepShape, weight_bytes: int, is_mixture: bool) -> "CounterChoice | None":
        """None if the step is too large to gain from them. A prompt's stages could even outlast a wait."""
        most = _MOST_MIXTURE_ROWS if is_mixture else _MOST_ROWS
        return None if shape.prompts or shape.rows > most else CounterChoice(weight_bytes, shape.deep, shape.rows)

    def default(self, workspace: Workspace) -> bool:
        """Only NVIDIA's GPUs for data centres have memory so fast that barriers take much of a step."""
        return workspace.device.description.is_for_data_centres

    def candidates(self, workspace: Workspace) -> list[bool]:
        return [False, True]


class Counters:
    """The counters of one model's steps."""

    def __init__(self, device: Device, lasting: Arena, host: Arena) -> None:
        self._device, self._lasting = device, lasting
        self._memory: dict[tuple[int, ...], tuple[Buffer, Buffer]] = {}
        self._ran_out = host.allocate(4)
        self._ran_out.view()[:] = 0

    @property
    def ran_out(self) -> bool:
        """Whether any wait so far has run out. The results of that step and of all later ones are then wrong."""
        return bool(self._ran_out.view(np.uint32)[0])

    def counted(self, stages: Sequence[Stage]) -> list[Stage]:
        """The same stages, with a counter wherever the kernels on both sides of a barrier can use one."""
        waves: list[list[Stage]] = [[]]
        for stage, waits in zip(stages, barriers(stages), strict=True):
            waves += [[]] * waits
            waves[-1].append(stage)
        linked = [*_links(waves), False]
        if not any(linked):
            return list(stages)

        awaited = (_workgroups(wave) if signals else 0 for wave, signals in zip(waves, linked[1:], strict=True))
        starts, counters = self._memory_for((0, *awaited))
        counted = [copy_stage("set counters", [(starts, counters)])]
        for number, (wave, (waits, signals)) in enumerate(zip(waves, pairwise(linked), strict=True)):
            own = counters.part(number * _SPACING, 2 * _SPACING)
            counted += [_with_counter(stage, own, waits, signals) if waits or signals else stage for stage in wave]
        arguments = counters, Out(self._ran_out), len(linked), _SPACING // 4
        check = Dispatch(kernel("check_counters", THREADS=_THREADS), (divide_up(len(linked), _THREADS),), arguments)
        last = max(number for number, stage in enumerate(counted) if stage.waits)
        counted.insert(last + 1, Stage("check counters", [check]))
        return counted

    def _memory_for(self, workgroups: tuple[int, ...]) -> tuple[Buffer, Buffer]:
        """The counters' first values, and the counters."""
        if workgroups not in self._memory:
            values = np.zeros((len(workgroups), _SPACING // 4), np.int32)
            values[:, 0] = workgroups
            starts, counters = self._lasting.allocate(values.nbytes), self._lasting.allocate(values.nbytes)
            writes = [Write(row.tobytes(), starts.part(wave * _SPACING)) for wave, row in enumerate(values)]
            run_once(self._device, [Stage("first values", writes)])
            self._memory[workgroups] = starts, counters
        return self._memory[workgroups]


def _links(waves: list[list[Stage]]) -> Iterator[bool]:
    """For each wave, whether a counter links it to the one before."""
    for able, run in groupby(all(_can_count(each) for stage in wave for each in stage.commands) for wave in waves):
        length = len(list(run))
        yield from [False] + [able and length >= _SHORTEST_CHAIN] * (length - 1)


def _can_count(command: Command) -> bool:
    if not isinstance(command, Dispatch):
        return False
    return command.kernel.can_count and len(command.push_constants()) + 8 <= PUSH_CONSTANT_BYTES


def _dispatches(stage: Stage) -> list[Dispatch]:
    return [command for command in stage.commands if isinstance(command, Dispatch)]


def _workgroups(wave: list[Stage]) -> int:
    return sum(math.prod(dispatch.groups) for stage in wave for dispatch in _dispatches(stage))


def _with_counter(stage: Stage, counter: Buffer, waits: bool, signals: bool) -> Stage:
    dependency = "Dependency", f"Counter<{POLLS * waits}, {str(signals).lower()}>"
    dispatches = [
        replace(
            dispatch,
            kernel=replace(dispatch.kernel, constants=(*dispatch.kernel.constants, dependency)),
            arguments=(Out(counter), *dispatch.arguments),
        )
        for dispatch in _dispatches(stage)
    ]
    return replace(stage, commands=dispatches, waits=waits, signals=signals)
