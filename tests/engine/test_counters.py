"""Counters in place of barriers change no bit, and a wait that runs out changes no token."""

from dataclasses import replace

import numpy as np
import pytest

import vkinfer
import vkinfer.loading
from tests.engine.models import DATA, LLAMA, fixture, ids, llama_tensors, load
from tests.engine.test_batching import assert_own_logits, endless, prompt, serve
from tests.engine.test_drafts import always_draft
from tests.engine.test_lora import factors, matrices, write_gguf
from tests.rig import TEST_SHADERS, best_device
from vkinfer.engine.drafts import NgramDrafter
from vkinfer.gpu import capabilities, slang
from vkinfer.gpu.description import Kind
from vkinfer.gpu.device import Device
from vkinfer.measure.check.first_use import open_probed
from vkinfer.measure.check.measure import measure
from vkinfer.measure.check.probes import PROBES
from vkinfer.ops import counters
from vkinfer.ops.few_rows import FusedRows
from vkinfer.ops.routing import ByToken
from vkinfer.ops.workspace import Workspace
from vkinfer.progress import silent

pytestmark = pytest.mark.skipif(not best_device().memory_model, reason="the device lacks Vulkan's memory model")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def counting(monkeypatch):
    """Has any device use counters. A CPU gets a GPU's kernels, since its own are not fused enough to have any."""

    def opened(wanted, progress=silent):
        device = open_probed(wanted, progress)
        if device.capabilities.counters:
            return device
        device.close()
        return Device(wanted, replace(device.capabilities, counters=True, cpu=False))

    monkeypatch.setattr(vkinfer.loading, "open_probed", opened)
    monkeypatch.setattr(counters.CounterChoice, "default", lambda *_: True)
    if best_device().kind == Kind.CPU:  # it runs kernels in order, so one look is enough
        monkeypatch.setattr(counters, "POLLS", 2)


def stall_attention(monkeypatch):
    """Attention never starts in the steps that are recorded with counters from now on."""

    def stalled(stage, *arguments, with_counter=counters._with_counter):
        stage = with_counter(stage, *arguments)
        dispatches = [replace(each, groups=(0,)) for each in stage.commands]
        return replace(stage, commands=dispatches) if stage.name == "attention" else stage

    monkeypatch.setattr(counters, "_with_counter", stalled)


def use_barriers(model):
    model.engine.runner.forget_steps()
    model.engine.runner.counters = None


def waiting_stages(model):
    return sum(stage.waits for each in model.engine.runner._recorded.values() for stage in each.program.stages)


def replies(model, *prompts):
    generations = [endless(model, tokens, 8, temperature=0, seed=0) for tokens in prompts]
    outcomes = serve(model.engine, dict.fromkeys(generations, 0))
    return [ids(outcomes[generation]) for generation in generations]


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=slow) for name in ("LoRA", "gemma4", "qwen35moe", "nemotron_h_moe"))]
)
def test_logits_have_the_bits_that_barriers_give(name, tmp_path):
    path, tokens, _ = fixture("llama" if name == "LoRA" else name)
    lora = write_gguf(tmp_path / "a.gguf", factors(matrices(llama_tensors(), "^blk"), 16)) if name == "LoRA" else None
    with load(path, lora=lora) as model:
        counted = np.concatenate(list(model.engine.logits(tokens[:12], 1)))
        assert waiting_stages(model) >= 10 and model.engine.runner.counters
        use_barriers(model)
        assert np.array_equal(np.concatenate(list(model.engine.logits(tokens[:12], 1))), counted)
        assert waiting_stages(model) == 0


@pytest.mark.parametrize(
    ("name", "sequences", "fused"),
    [
        pytest.param("qwen35moe", 1, True, marks=slow),
        ("llama", 3, False),
        pytest.param("llama", 13, False, marks=slow),
        pytest.param("gpt-oss", 3, True, marks=slow),
        pytest.param("nemotron_h_moe", 3, True, marks=slow),
        pytest.param("qwen3moe", 13, True, marks=slow),
    ],
)
def test_steps_of_a_few_rows_have_counters_too(name, sequences, fused, monkeypatch):
    """Some rows of these steps are not in use, so some workgroups have no work. A lone sequence has drafts."""
    if fused:
        monkeypatch.setattr(ByToken, "default", lambda *_: True)
        monkeypatch.setattr(FusedRows, "default", FusedRows.tile)
    if (sequences > 4 or not fused) and best_device().kind == Kind.CPU:  # `matmul_few` needs NVIDIA's fragments
        monkeypatch.setattr(slang, "SEARCH_PATH", (TEST_SHADERS / "emulated", *slang.SEARCH_PATH))
        monkeypatch.setattr(Workspace, "fragments", {"EMULATED": True})
    always_draft(monkeypatch, 2)
    monkeypatch.setattr(vkinfer.loading, "_head_for", lambda *_: None)
    monkeypatch.setattr(NgramDrafter, "offers", lambda *_: True)
    monkeypatch.setattr(NgramDrafter, "draft", lambda _, lengths: {each: [9] * n for each, n in lengths.items()})

    def run():
        prompts = [prompt(3 + seed % 7, seed) for seed in range(sequences)]
        model.engine.runner.kv.reset()
        generations = [endless(model, tokens, 5, temperature=0, seed=0) for tokens in prompts]
        return serve(model.engine, dict.fromkeys(generations, 0))

    with load(DATA / f"{name}.gguf", parallel=max(sequences, 3), speculate=sequences == 1) as model:
        counted, runner = run(), model.engine.runner
        widest = max((shape for shape in runner._recorded if not shape.prompts), key=lambda shape: shape.rows)
        assert widest.rows > sequences
        assert sum(stage.waits for stage in runner._recorded[widest].program.stages) >= 10 and runner.counters
        use_barriers(model)
        assert list(run().values()) == list(counted.values())
        for generation, pieces in counted.items():
            assert_own_logits(model, generation, pieces)


@pytest.mark.parametrize(
    ("path", "devices", "parallel"),
    [
        pytest.param(LLAMA, 1, 1, id="llama"),
        pytest.param(LLAMA, 1, 2, id="a batch", marks=slow),
        pytest.param(DATA / "qwen35moe.gguf", 1, 1, id="recurrent", marks=slow),
        pytest.param(LLAMA, 2, 1, id="split", marks=slow),
    ],
)
def test_a_wait_that_runs_out_changes_no_token(path, devices, parallel, monkeypatch):
    monkeypatch.setattr(FusedRows, "default", FusedRows.tile)  # so that any device has counters in a batch
    stall_attention(monkeypatch)
    with vkinfer.load(path, 96, ",".join([str(best_device().index)] * devices), parallel=parallel) as model:
        runner, prompts = model.engine.runner, (prompt(9), prompt(5))
        assert all(each.counters for each in runner.runners)
        recovered = replies(model, *prompts)
        assert not any(each.counters for each in runner.runners)
        runner.kv.reset()
        assert recovered == replies(model, *prompts)


@slow
def test_a_draft_model_recovers_too(monkeypatch):
    stall_attention(monkeypatch)
    always_draft(monkeypatch, 3)
    with load(draft=LLAMA) as model:
        recovered = replies(model, prompt(9))
        assert model.engine.speculation.drafter.runner.counters is None
        assert model.engine.speculation.accepted > 0
    with load() as model:
        use_barriers(model)
        assert recovered == replies(model, prompt(9))


def test_logits_go_on_where_a_wait_ran_out(monkeypatch):
    with load() as model:
        expected, rows = list(model.engine.logits(prompt(6), 1)), model.engine.logits(prompt(6), 1)
        first = [next(rows), next(rows)]
        stall_attention(monkeypatch)
        model.engine.runner.forget_steps()
        assert np.array_equal([*first, *rows], expected)
        assert model.engine.runner.counters is None


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_probe_tells_whether_counters_work(is_broken, monkeypatch):
    if is_broken:
        monkeypatch.setattr(counters, "_workgroups", lambda wave: 1 << 20)
    (case,) = (case for case in PROBES if case.name == "counters")
    allowed = replace(capabilities.capabilities(best_device()), counters=True)
    assert measure(best_device(), allowed, [case], silent)[case].right != is_broken
