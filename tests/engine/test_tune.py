"""Tuning and profiling. The steps really run, but a script says how long they take, so that no result is luck."""

import json
from dataclasses import asdict, replace

import pytest

from tests.engine.models import CONTEXT, LOGITS, TOKENS, TOLERANCE, llama_tensors, load
from tests.rig import error
from vkinfer import VkinferError
from vkinfer.gpu import cache
from vkinfer.measure.trial import Trial, profile
from vkinfer.measure.tune import tune
from vkinfer.ops.attention_tiles import Attention, ScalarTile
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.kv_cache import Heads
from vkinfer.ops.workspace import Workspace

DECODE = (1, 8)


class Faulty:
    """Marks a tile that stands for a miscompiled kernel."""


@pytest.fixture(autouse=True)
def own_tiles(tmp_path, monkeypatch):
    """Winners stay out of the other tests' cache, while compiled kernels still come from it."""
    path = cache._path
    monkeypatch.setattr(cache, "_path", lambda kind, key: (tmp_path / "tiles") if kind == "tiles" else path(kind, key))


@pytest.fixture(autouse=True)
def tiles_alone(monkeypatch):
    """Whether to use counters is a choice with no tile that could be made faulty."""
    monkeypatch.setenv("VKINFER_DISABLE", "counters")


def stage_a_contest(model, monkeypatch, rival_seconds=None, skipped="attention output F16"):
    """Each problem of a decode step gets two candidates: a faulty one, which is the fastest, and a real rival.

    With a faulty tile in use, the stages named `skipped` do nothing. Returns each problem's default and rival.
    """
    workspace, build, run = model.engine.runner.workspace, model.engine.runner.build, Trial.run
    defaults = {problem: workspace.tiles[problem] for problem in Trial(model, *DECODE, decodes=True).build().problems}
    rivals, candidates = {}, {}
    for problem, default in defaults.items():
        others = [tile for tile in problem.candidates(workspace) if tile != default] if rival_seconds else []
        rivals[problem] = others[0] if others else default
        candidates[problem] = [
            type("FaultyTile", (Faulty, type(default)), {"__repr__": lambda _: "faulty"})(**asdict(default)),
            rivals[problem],
        ]
    for kind in {type(problem) for problem in defaults}:
        monkeypatch.setattr(kind, "candidates", lambda problem, workspace: candidates.get(problem, []))

    def is_faulty():
        return any(isinstance(tile, Faulty) for tile in workspace.tiles.values())

    def faulty_build(*shape):
        step, logits = build(*shape)
        if is_faulty():
            step.stages[:] = [stage for stage in step.stages if stage.name != skipped]
        return step, logits

    def scripted_run(trial, at_least=0):
        run(trial)
        changed = sum(workspace.tiles[problem] != default for problem, default in defaults.items())
        return 0.0 if is_faulty() else (rival_seconds or 1.0) ** changed

    monkeypatch.setattr(model.engine.runner, "build", faulty_build)
    monkeypatch.setattr(Trial, "run", scripted_run)
    return defaults, rivals


def test_the_fastest_right_tile_wins_and_is_kept(monkeypatch):
    with load() as model:
        defaults, rivals = stage_a_contest(model, monkeypatch, rival_seconds=0.5)
        outcomes = list(tune(model, (DECODE, DECODE)))  # a problem is settled once
    assert rivals != defaults
    assert [outcome.winner for outcome in outcomes] == list(rivals.values())
    assert [next(iter(outcome.seconds)) for outcome in outcomes] == list(defaults.values())
    assert all([isinstance(tile, Faulty) for tile in outcome.wrong] == [True] for outcome in outcomes)

    with load() as model:
        assert error(model.logits(TOKENS, chunk=1), LOGITS) <= TOLERANCE
        assert {problem: model.engine.runner.workspace.tiles[problem] for problem in rivals} == rivals


def test_tiles_that_the_first_release_saved_are_still_used():
    problem = (
        "Attention(heads=Heads(count=4, kv_count=2, size=32, window=0), format=KvFormat(bits=16, narrow_float='Half'),"
        " tokens=1, deep=False, sequences=1)"
    )
    tile = "ScalarTile(threads=128, lanes=4, queries=1, sets=1, splits=1, ahead=True)"
    with load() as model:
        workspace = model.engine.runner.workspace
        c, description = workspace.capabilities, model.device.description
        key = (
            f"{description.uuid.hex()} {description.driver_name} Capabilities(subgroup_size={c.subgroup_size}, "
            f"half_shuffles={c.half_shuffles}, fp16={c.fp16}, bf16={c.bf16}, int_dot={c.int_dot}, coopmat={c.coopmat}, "
            f"matrix_attention={c.matrix_attention}, overlapping_submissions={c.overlapping_submissions}, cpu={c.cpu}, "
            f"cores={c.cores}, shared_memory={c.shared_memory}, max_threads={c.max_threads}, quirks={c.quirks})"
        )
        cache.write("tiles", key, json.dumps({problem: tile}).encode())
        workspace = Workspace(model.device, None, None)
    workspace.capabilities = replace(workspace.capabilities, cpu=False, subgroup_size=32, max_threads=1024)
    ours = Attention(Heads(4, 2, 32), KV_FORMATS["f16"], 1, False)
    assert workspace.tile(ours) == ScalarTile(128, 4, 1, ahead=True) != ours.default(workspace)


def test_tiles_that_cannot_be_saved_are_an_error(monkeypatch, tmp_path):
    (tmp_path / "tiles").mkdir()  # in the way of the entry, since permissions wouldn't stop a test that runs as root
    with load() as model:
        stage_a_contest(model, monkeypatch)
        with pytest.raises(VkinferError, match="couldn't save"):
            next(tune(model, (DECODE,)))


def test_a_gain_within_the_noise_changes_nothing(monkeypatch):
    with load() as model:
        defaults, _ = stage_a_contest(model, monkeypatch, rival_seconds=0.9999)
        assert [outcome.winner for outcome in tune(model, (DECODE,))] == list(defaults.values())


def test_a_tile_that_leaves_the_logits_unwritten_is_wrong(monkeypatch):
    with load() as model:
        defaults, _ = stage_a_contest(model, monkeypatch, skipped="output F16")
        assert [outcome.winner for outcome in tune(model, (DECODE,))] == list(defaults.values())


def test_steps_beyond_the_context_are_skipped(model):
    assert list(tune(model, ((1, CONTEXT), (CONTEXT, 0)))) == []


def test_a_profile_accounts_for_every_layer(model):
    kernels, tensors = profile(Trial(model, *DECODE, decodes=True), repeats=2), llama_tensors()
    by_name = {kernel.name: kernel for kernel in kernels}
    assert [kernel.seconds for kernel in kernels] == sorted((kernel.seconds for kernel in kernels), reverse=True)
    assert kernels[0].seconds > 0
    for name, calls, weights in (("down F16", 2, "blk.0.ffn_down.weight"), ("output F16", 1, "token_embd.weight")):
        assert by_name[name].calls == calls
        assert by_name[name].flops == calls * 2 * tensors[weights].size
        assert by_name[name].bytes == calls * tensors[weights].nbytes
