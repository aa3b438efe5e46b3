"""Choosing between kernels, and away from tiles that spill. A script stands in for the clock and for the driver."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from tests.engine.models import CONTEXT, LLAMA, LOGITS, TOKENS, TOLERANCE, fixture, load
from tests.engine.test_tune import own_tiles as own_tiles
from tests.rig import best_device, error
from vkinfer.engine.settings import LoadSettings
from vkinfer.files.gguf import read_gguf
from vkinfer.gpu.description import Kind
from vkinfer.gpu.pipelines import Pipelines
from vkinfer.gpu.statistics import Statistics
from vkinfer.loading import load_model
from vkinfer.measure.trial import Trial
from vkinfer.measure.tune import tune
from vkinfer.ops.delta_net import DeltaPrompts, Reading
from vkinfer.ops.few_rows import FewRows, TeamTile
from vkinfer.ops.formats import FORMATS
from vkinfer.ops.matmul import Family, FamilyChoice, Matmul
from vkinfer.ops.matmul_tiles import PortableTile
from vkinfer.ops.matvec import Matvec
from vkinfer.ops.workspace import Workspace

ON_GPU = best_device().kind != Kind.CPU


def load_for_four():
    return load_model(read_gguf(LLAMA), LoadSettings(CONTEXT, parallel=4), best_device().index)


def tiles(model, kind, rows, decodes=False):
    problems = Trial(model, rows, 0, decodes).build().problems
    return [model.engine.runner.workspace.tiles[problem] for problem in problems if isinstance(problem, kind)]


def tune_by_script(model, monkeypatch, step, decodes, kinds, is_fast):
    """Only problems of these kinds have rivals, and each tile that `is_fast` halves a step's time."""
    workspace, run = model.engine.runner.workspace, Trial.run

    def scripted_run(trial, at_least=0):
        if ON_GPU:
            run(trial)
        return 0.5 ** sum(map(is_fast, workspace.tiles.values()))

    with monkeypatch.context() as patch:
        patch.setattr(Trial, "run", scripted_run)
        if not ON_GPU:  # a CPU would take minutes to compile the rivals
            patch.setattr(Pipelines, "build", lambda *_: None)
            patch.setattr(Trial, "recorded", lambda *_, timed: nullcontext())
            patch.setattr(Trial, "logits", lambda _: LOGITS)
        for kind in {type(problem) for problem in Trial(model, *step, decodes).build().problems} - set(kinds):
            patch.setattr(kind, "candidates", lambda problem, workspace: [])
        return list(tune(model, (step,), decodes))


def test_another_kernel_can_win_and_then_serves_prompts_of_every_size(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(Workspace, "fragments", {"LEFT_ORDER": 0})
    with load() as model:
        families = FamilyChoice(128, 128, (FORMATS["F16"],)).candidates(model.engine.runner.workspace)
        if families == [Family.PORTABLE]:
            pytest.skip("the device has one kernel for prompts")
        assert PortableTile not in map(type, tiles(model, Matmul, 32))
        outcomes = tune_by_script(model, monkeypatch, (32, 0), False, [], lambda tile: tile == Family.PORTABLE)
    assert {(*each.seconds, each.winner) for each in outcomes if each.winner in families} == {
        (*families, Family.PORTABLE)
    }
    with load() as model:
        assert {type(tile) for rows in (32, 64) for tile in tiles(model, Matmul, rows)} == {PortableTile}
        assert not ON_GPU or error(model.logits(TOKENS, chunk=32), LOGITS) <= TOLERANCE


def test_another_kernel_and_subgroup_size_can_win_for_a_batch(monkeypatch):
    def candidates(problem, workspace, offered=FewRows.candidates):
        team = next(tile for tile in offered(problem, workspace) if isinstance(tile, TeamTile))
        return [replace(team, subgroup_size=workspace.capabilities.subgroup_size)]

    def is_rival(tile):
        return isinstance(tile, TeamTile) and tile.subgroup_size > 0

    monkeypatch.setattr(FewRows, "candidates", candidates)
    with load_for_four() as model:
        outcomes = tune_by_script(model, monkeypatch, (4, 0), True, [FewRows], is_rival)
    assert not any(outcome.wrong for outcome in outcomes)
    with load_for_four() as model:
        assert {is_rival(tile) for tile in tiles(model, FewRows, 4, decodes=True)} == {True}


def test_a_tile_that_spills_gives_way_to_the_next(monkeypatch):
    def default(problem, workspace, usual=Matvec.default):
        return replace(usual(problem, workspace), depth=2)

    def statistics(pipelines, kernel):
        return Statistics(None, {"Spills": 9 * (dict(kernel.constants).get("DEPTH") == 2)})

    monkeypatch.setattr(Matvec, "default", default)
    monkeypatch.setattr(Pipelines, "_statistics", statistics)
    monkeypatch.setattr(Workspace, "hears_of_spills", True)
    with load() as model:
        assert error(model.logits(TOKENS[:4], chunk=1), LOGITS[:4]) <= TOLERANCE
        assert {tile.depth for tile in tiles(model, Matvec, 1, decodes=True)} == {1}


@pytest.mark.slow
def test_latent_attention_gives_way_too(monkeypatch):
    def statistics(pipelines, kernel):
        constants = dict(kernel.constants)
        is_large = constants.get("BY_ROW") and constants["QUERIES"] > 1
        return Statistics(None, {"Spills": 9 * bool(is_large)})

    monkeypatch.setenv("VKINFER_DISABLE", "coopmat")  # only scalar attention has smaller tiles to fall back on
    monkeypatch.setattr(Pipelines, "_statistics", statistics)
    monkeypatch.setattr(Workspace, "hears_of_spills", True)
    path, tokens, expected = fixture("deepseek2")
    with load(path) as model:
        assert error(model.logits(tokens[:8], chunk=1), expected[:8]) <= TOLERANCE
        assert not any(statistics(None, kernel).spills for kernel in model.device.pipelines._built)


@pytest.mark.slow
def test_attention_and_the_delta_net_give_way_too(monkeypatch):
    def statistics(pipelines, kernel):
        constants = dict(kernel.constants)
        is_large = (constants.get("BY_ROW") and constants["QUERIES"] > 1) or constants.get("CHUNK", 0) > 4
        return Statistics(None, {"Spills": 9 * is_large})

    monkeypatch.setattr(Pipelines, "_statistics", statistics)
    monkeypatch.setattr(Workspace, "hears_of_spills", True)
    monkeypatch.setattr(DeltaPrompts, "default", lambda *_: Reading.TOKENS)
    path, tokens, expected = fixture("qwen35")
    with load(path) as model:
        for chunk in (1, 21):
            assert error(model.logits(tokens[:21], chunk=chunk), expected[:21]) <= TOLERANCE
        built = model.device.pipelines._built
        assert {"attention_scalar", "delta_net"} <= {kernel.path.stem for kernel in built}
        assert not any(statistics(None, kernel).spills for kernel in built)
