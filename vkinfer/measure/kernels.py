"""Compiling the kernels that a model would use on a device, with no weights loaded, to ask the driver about them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

from vkinfer.engine.steps import decode_shape, prefill_shape
from vkinfer.engine.survey import Survey, nowhere
from vkinfer.files.gguf import GgufFile
from vkinfer.gpu.commands import Dispatch
from vkinfer.gpu.device import Device
from vkinfer.gpu.kernel import Kernel
from vkinfer.gpu.memory import Arena, Buffer
from vkinfer.gpu.statistics import Statistics
from vkinfer.ops.arithmetic import divide_up
from vkinfer.ops.attention import spare_splits
from vkinfer.ops.batch import PAGE, StepShape
from vkinfer.ops.sample import sample
from vkinfer.ops.step import Step, kernels_by_problem
from vkinfer.ops.weights import PART_BYTES, WeightLoader
from vkinfer.ops.workspace import Workspace
from vkinfer.progress import Progress, silent


@dataclass(frozen=True)
class Compiled:
    """A kernel, at the first stage of a step that uses it."""

    step: str
    stage: str
    dispatch: Dispatch
    subgroup_size: int | None
    statistics: Statistics

    @property
    def workgroups(self) -> int:
        return math.prod(self.dispatch.groups)

    @property
    def threads(self) -> int:
        return int(dict(self.dispatch.kernel.constants)["THREADS"])


class _NoMemory(Arena):
    def allocate(self, size: int) -> Buffer:
        return nowhere(size)


class _DryWorkspace(Workspace):
    def zeroed(self, name: str, size: int) -> Buffer:
        return nowhere(size)


def named_shapes(sequences: list[int], prompts: list[int]) -> dict[str, StepShape]:
    """The steps that decode these numbers of sequences, early and deep in the context, and those for these prompts."""
    decodes = [decode_shape(count, deep) for count in sequences for deep in (False, True)]
    return {
        "deep " * shape.deep + ("decode" if shape.rows == 1 else f"batch of {shape.rows}"): shape for shape in decodes
    } | {f"prompt of {shape.rows}": shape for shape in map(prefill_shape, prompts)}


def compile_steps(
    file: GgufFile, kv_type: str, shapes: Mapping[str, StepShape], wanted: str | None, progress: Progress = silent
) -> list[Compiled]:
    """Each step's distinct kernels, in the order in which it runs them. A deep step lists only what it adds."""
    survey = Survey(file, kv_type)
    with closing(Device(wanted)) as device:
        uses = list(_uses(survey, device, shapes, progress))
        statistics = device.pipelines.statistics((dispatch.kernel for *_, dispatch in uses), progress)
    compiled = []
    for step, stage, dispatch in uses:
        told, asked = statistics[dispatch.kernel], device.pipelines.subgroup_size(dispatch.kernel)
        compiled.append(Compiled(step, stage, dispatch, told.subgroup_size or (asked if asked > 1 else None), told))
    return compiled


def _uses(
    survey: Survey, device: Device, shapes: Mapping[str, StepShape], progress: Progress
) -> Iterator[tuple[str, str, Dispatch]]:
    part_bytes = min(device.description.max_allocation, PART_BYTES)
    network = survey.build(WeightLoader(lambda size, _: nowhere(size), part_bytes))
    workspace = _DryWorkspace(device, _NoMemory(device), _NoMemory(device))
    pages, windows = divide_up(survey.context.trained, PAGE), bool(survey.layout.window_page)

    def build(shape: StepShape) -> Step:
        layout = network.batch_layout(shape, pages, windows, spare_splits(device.capabilities))
        step = Step(workspace, layout, nowhere(layout.size), nowhere(4 * shape.sequences))
        sample(step, network.forward(step))
        return step

    steps = {name: build(shape) for name, shape in shapes.items()}
    while workspace.avoid_spills(kernels_by_problem(steps.values()), progress):
        steps = {name: build(shape) for name, shape in shapes.items()}
    seen: set[Kernel] = set()
    for name, step in steps.items():
        if not step.shape.deep:
            seen.clear()
        for stage in step.stages:
            for command in stage.commands:
                if isinstance(command, Dispatch) and command.kernel not in seen:
                    seen.add(command.kernel)
                    yield name, stage.name, command
