"""Finding the best kernels, tiles and subgroup sizes for a model on the user's own device.

A candidate is timed inside a whole step, where caches are as cold as they really are, and counts only if the
step's logits stay the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkinfer.engine.model import Model
from vkinfer.errors import VkinferError
from vkinfer.measure.trial import Trial
from vkinfer.ops.matmul import FamilyChoice, Matmul
from vkinfer.ops.step import Step
from vkinfer.ops.workspace import HasFallbacks, Problem, Workspace
from vkinfer.paths import cache_folder

STEPS = ((1, 64), (1, 4096), (2048, 0), (1024, 0), (512, 0), (128, 0), (32, 0))
"""(tokens, depth) of the steps that are tuned."""
CONTEXT = 1 + max(count + depth for count, depth in STEPS)

_SECONDS_EACH = 0.05
_LEAST_GAIN = 0.002  # less is noise
_LARGEST_ERROR = 0.05  # another order of sums rounds int8 activations differently; a wrong kernel is off by far more


@dataclass(frozen=True)
class Outcome:
    tokens: int
    depth: int
    layer: str
    seconds: dict[Any, float]
    """The whole step's time with each tile that gave the right logits. The first is the one in use before."""
    wrong: list[Any]
    winner: Any


def tune(model: Model, steps: tuple[tuple[int, int], ...] = STEPS, decodes: bool = False) -> Iterator[Outcome]:
    """Yields as each layer is settled. Winners are kept for this device as they are found."""
    runner, settled = model.engine.runner, set[Problem[Any]]()
    for count, depth in steps:
        if depth + (1 if decodes else count) >= model.ctx or count > runner.plan.limits.rows:
            continue
        trial = Trial(model, count, depth, decodes or count == 1)
        # The step is looked at anew each time, since a winner may be another kernel, which has other problems.
        while unsettled := [each for each in _problems(runner.workspace, trial).items() if each[0] not in settled]:
            problem, layer = unsettled[0]
            seconds, wrong = _time_tiles(model, trial, problem)
            before = next(iter(seconds))
            winner = min(seconds, key=lambda tile: seconds[tile] * (1 - _LEAST_GAIN if tile == before else 1))
            _use(runner.workspace, trial, problem, winner)
            if not runner.workspace.save_tile(problem):
                raise VkinferError(
                    f"vkinfer couldn't save the tiles, because its cache, {cache_folder()}, can't be written. "
                    "Set VKINFER_CACHE to a folder that can, and tune again."
                )
            runner.forget_steps()
            settled.add(problem)
            yield Outcome(count, depth, layer, seconds, wrong, winner)


def _problems(workspace: Workspace, trial: Trial) -> dict[Problem[Any], str]:
    """Those of a step, each with its layer. A matmul's kernel is chosen before that kernel's tile."""
    problems: dict[Problem[Any], str] = {}
    for problem, layer in _without_spills(workspace, trial).problems.items():
        if isinstance(problem, Matmul) and len(problem.family_choice.candidates(workspace)) > 1:
            problems.setdefault(problem.family_choice, layer)
        problems[problem] = layer
    return problems


def _use(workspace: Workspace, trial: Trial, problem: Problem[Any], tile: Any) -> None:
    """Another kernel takes the place of the old one's tiles, in steps of every size."""
    changes_family = isinstance(problem, FamilyChoice) and tile != workspace.choice(problem)
    workspace.tiles[problem] = tile
    if changes_family:
        workspace.forget(
            [each for each in workspace.tiles if isinstance(each, Matmul) and each.family_choice == problem]
        )
        _without_spills(workspace, trial)


def _without_spills(workspace: Workspace, trial: Trial) -> Step:
    step = trial.build()
    while workspace.avoid_spills(step.kernels):
        step = trial.build()
    return step


def _time_tiles(model: Model, trial: Trial, problem: Problem[Any]) -> tuple[dict[Any, float], list[Any]]:
    runner = model.engine.runner
    workspace = runner.workspace
    tiles = list(dict.fromkeys([workspace.choice(problem), *problem.candidates(workspace)]))
    seconds, wrong, steps = {}, [], {}
    try:
        for tile in tiles:
            _use(workspace, trial, problem, tile)
            steps[tile] = trial.build()
        if isinstance(problem, HasFallbacks):  # a winner that spills would be replaced when the model is next loaded
            theirs = {tile: steps[tile].kernels.get(problem, ()) for tile in tiles[1:]}
            spilling = workspace.spilling(theirs, runner.progress)
            tiles = [tile for tile in tiles if tile not in spilling]
        kernels = (kernel for tile in tiles for stage in steps[tile].stages for kernel in stage.kernels)
        runner.device.pipelines.build(kernels, runner.progress)

        for index, tile in enumerate(tiles):
            runner.progress("Timing tiles", index, len(tiles))
            _use(workspace, trial, problem, tile)
            with trial.recorded(timed=False):
                if index == 0:
                    trial.warm_up()
                    expected = trial.logits()
                taken = trial.run(_SECONDS_EACH)
            if index == 0 or np.linalg.norm(trial.logits() - expected) <= _LARGEST_ERROR * np.linalg.norm(expected):
                seconds[tile] = taken
            else:
                wrong.append(tile)
        runner.progress("Timing tiles", len(tiles), len(tiles))
    finally:
        _use(workspace, trial, problem, tiles[0])
    return seconds, wrong
