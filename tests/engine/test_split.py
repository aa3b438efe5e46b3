"""A model on several devices, which here are one device that is opened several times."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import vkinfer
from tests.engine.models import (
    DATA,
    LLAMA,
    LOGITS,
    TOKENS,
    TOLERANCE,
    fixture,
    forget,
    ids,
    llama_tensors,
    write_variation,
)
from tests.engine.reference import Reference
from tests.engine.test_batching import assert_own_logits, endless, prompt, serve
from tests.engine.test_drafts import always_draft
from tests.engine.test_every_family import assert_recorded_logits
from tests.engine.test_expert_cache import force_cache
from tests.engine.test_faults import driver  # noqa: F401
from tests.engine.test_lora import factors, matrices, merged, write_gguf
from tests.pictures import models as pictures
from tests.pictures.test_families import errors
from tests.rig import best_device, error
from vkinfer import DeviceLost
from vkinfer.engine.draft_model import DraftModel
from vkinfer.engine.segment_runner import SegmentRunner
from vkinfer.gpu.api import vk
from vkinfer.gpu.capabilities import Capabilities, capabilities
from vkinfer.gpu.device import Device


def load(path=LLAMA, ctx=200, devices=2, parallel=4, **options):
    return vkinfer.load(path, ctx, ",".join([str(best_device().index)] * devices), parallel=parallel, **options)


@pytest.fixture(scope="module")
def halves():
    with load() as model:
        yield model


def assert_serves(model):
    """Requests come and go, and one goes on from a prefix of another."""
    plans = [(5, 9, 0), (30, 3, 0), (1, 8, 1), (125, 6, 2), (9, 5, 9)]  # prompt, reply, arrival
    arrivals = {endless(model, prompt(size), count, temperature=5, checkpoints=[20]): at for size, count, at in plans}
    arrivals[follower := endless(model, prompt(125)[:20] + prompt(9), 4, temperature=5)] = 12
    leaver = endless(model, prompt(7, 1), 50)
    outcomes = serve(model.engine, arrivals | {leaver: 1}, {leaver: 7})
    assert follower.reused == 20
    for generation in arrivals:
        assert_own_logits(model, generation, outcomes[generation])


def test_logits_and_penalized_replies_are_those_of_one_device(halves):
    def results(model):
        reply = model.generate(TOKENS[:9], 30, seed=1, repeat_penalty=3, frequency_penalty=1, ignore_eos=True)
        return ids(reply), model.logits(TOKENS, 32), model.logits(TOKENS[:9], 1)

    with load(devices=1) as whole:
        assert all(map(np.array_equal, results(halves), results(whole)))
    assert error(halves.logits(TOKENS, 32), LOGITS) <= TOLERANCE


@pytest.mark.parametrize("polling", [False, True], ids=["sleeping", "polling, as on a GPU"])
def test_sequences_in_micro_batches_get_their_own_logits(halves, monkeypatch, polling):
    for device in halves.devices:
        monkeypatch.setattr(device, "polling", polling)
    forget(halves)
    assert_serves(halves)


@pytest.mark.parametrize("sizes", [[190], [3, 4]], ids=["a prompt", "a batch"])
def test_both_devices_have_work_at_once(halves, monkeypatch, sizes):
    """A step counts as running until it is waited for, so this doesn't depend on which device is faster."""
    both, wait = Counter(), Device.wait

    def watched(device, submission):
        both[all(runner._submitted for runner in halves.engine.runner.runners)] += 1
        wait(device, submission)

    forget(halves)
    monkeypatch.setattr(Device, "wait", watched)
    monkeypatch.setattr(SegmentRunner, "poll", lambda runner: None)
    monkeypatch.setattr(halves.engine.scheduler, "limits", replace(halves.plan.limits, rows=32, busy_rows=32))
    generations = [endless(halves, prompt(size), 1 if size > 100 else 12) for size in sizes]
    serve(halves.engine, dict.fromkeys(generations, 0))
    assert both[True] >= both[False] / 2


def test_an_interrupted_wait_leaves_a_model_that_works(halves, monkeypatch):
    expected, wait = ids(halves.generate(TOKENS[:9], 8, temperature=0)), Device.wait
    for waits in range(1, 6):

        def interrupted(device, submission, left=iter(range(waits))):  # noqa: B008
            if next(left, None) is None:
                raise KeyboardInterrupt
            wait(device, submission)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Device, "wait", interrupted)
            list(halves.generate(TOKENS[20:30], 50, ignore_eos=True))
        assert ids(halves.generate(TOKENS[:9], 8, temperature=0)) == expected


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkWaitSemaphores"])
def test_losing_either_device_is_an_error_and_the_model_still_closes(driver, function, lost):  # noqa: F811
    with load(parallel=1) as model:
        stream, working = model.generate(TOKENS[:5], 20, temperature=0), getattr(driver, function)
        next(stream)
        handles = model.devices[lost].handle, model.devices[lost]._queue

        def failing(handle, *rest):
            return vk.VK_ERROR_DEVICE_LOST if handle in handles else working(handle, *rest)

        model.devices[lost].polling = bool(lost)
        setattr(driver, function, failing)
        with pytest.raises(DeviceLost, match="GPU was lost"):
            list(stream)
        with pytest.raises(DeviceLost, match="GPU was lost"):
            model.logits(TOKENS)
    assert driver.alive() == {}


@pytest.mark.slow
def test_an_allocation_that_fails_leaves_nothing_behind(driver):  # noqa: F811
    load().close()
    before = driver.calls["vkAllocateMemory"]
    with load():
        allocations = driver.calls["vkAllocateMemory"] - before
    for successes in range(allocations):
        driver.faults["vkAllocateMemory"] = (
            driver.calls["vkAllocateMemory"] + successes,
            vk.VK_ERROR_OUT_OF_DEVICE_MEMORY,
        )
        with pytest.raises(vkinfer.VkinferError, match="out of memory"):
            load()
        assert driver.alive() == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in DATA.glob("*.npz")))
def test_every_family_gives_transformers_logits(name):
    path, tokens, expected = fixture(name)
    with load(path, 96, parallel=1) as model:
        assert error(model.logits(tokens), expected) <= TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shares"), [("gemma4", "1,1,4"), ("qwen4exp", "1,2,1"), ("nemotron_h_moe", "1,1,1")])
def test_windows_shared_caches_states_and_streams_on_three_devices(name, shares):
    path, tokens, expected = fixture(name)
    with load(path, devices=3, tensor_split=shares) as model:
        assert_serves(model)
        assert_recorded_logits(next(model.pieces(endless(model, tokens[:41], 1, temperature=0))), expected[40])


@pytest.mark.slow
def test_devices_with_other_capabilities_each_get_their_own_kernels(monkeypatch):
    switches = iter([(), ("subgroups", "int-dot", "fp16", "coopmat")])

    def opened(wanted, progress):
        return Device(wanted, capabilities(best_device(), next(switches)))

    monkeypatch.setattr("vkinfer.loading.open_probed", opened)
    with load(ctx=96, parallel=1) as model:
        assert model.devices[0].capabilities != model.devices[1].capabilities
        assert max(error(model.logits(TOKENS, chunk), LOGITS) for chunk in (1, None)) <= TOLERANCE


@pytest.mark.slow
def test_steps_of_many_submissions(monkeypatch):
    monkeypatch.setattr(Capabilities, "submission_flops", 1e6)
    with load() as model:
        assert_serves(model)


@pytest.mark.slow
def test_each_device_caches_its_own_experts(monkeypatch):
    path, tokens, expected = fixture("mixtral")
    force_cache(monkeypatch, 0.7)
    with load(path, 96, parallel=1) as model:
        assert max(error(model.logits(tokens, chunk), expected) for chunk in (1, None, 1)) <= TOLERANCE
        assert [cache.traffic().hits > 0 for cache in model.engine.runner.expert_caches] == [True, True]


@pytest.mark.slow
def test_adapters_go_with_their_layers(tmp_path):
    tensors = llama_tensors()
    pairs = factors(matrices(tensors, "^blk") | {"output.weight": tensors["token_embd.weight"].shape}, 16)
    whole = merged(tensors | {"output.weight": tensors["token_embd.weight"]}, (pairs, 1))
    expected = Reference(write_variation(tmp_path / "merged.gguf", whole)).logits(TOKENS[:30])
    with load(lora=write_gguf(tmp_path / "adapter.gguf", pairs)) as model:
        assert error(model.logits(TOKENS[:30]), expected) <= TOLERANCE < error(LOGITS[:30], expected) / 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3vl", "gemma3"])
def test_pictures(name):
    first, second, _, places, expected = pictures.recorded(name)
    with load(pictures.DATA / f"{name}.gguf", 1024, tensor_split=(1, 9)) as model:
        asked = pictures.prompt_of(model, pictures.chat(first, second))
        logits = np.concatenate([*model.engine.logits(list(asked.tokens), 128, asked.pictures)])
        assert errors(logits[places], expected).max() <= TOLERANCE


@pytest.mark.slow
def test_a_prediction_head_drafts_as_on_one_device(monkeypatch):
    drafts, draft = {1: {}, 2: {}}, DraftModel.draft

    def recorded(drafter, lengths):
        ((sequence, tokens),) = (made := draft(drafter, lengths)).items()
        drafts[len(model.devices)][len(sequence.tokens)] = tokens
        return made

    always_draft(monkeypatch, 3)
    monkeypatch.setattr(DraftModel, "draft", recorded)
    for devices in drafts:
        with load(DATA / "qwen35.gguf", devices=devices, parallel=1, speculate=True) as model:
            generation = endless(model, prompt(18), 12, temperature=0, seed=0)  # whose drafts have no near ties
            assert_own_logits(model, generation, list(model.pieces(generation)))
    assert drafts[2].items() <= drafts[1].items() and len(drafts[2]) > 3


@pytest.mark.slow
def test_gemmas_assistant_finds_the_caches_that_it_reads():
    recorded = json.loads((DATA / "gemma4-assisted.json").read_text())
    length, expected = max((int(length), tokens) for length, tokens in recorded["drafts"].items() if tokens)
    with load(DATA / "gemma4-assisted.gguf", parallel=1, speculate=True, tensor_split="9,1") as model:
        *start, last = recorded["tokens"][:length]
        model.engine.add(generation := endless(model, start, 9, temperature=0, biases={last: 100}))
        sequence = model.engine.sequence(generation)
        sequence.limit = length
        while len(sequence.tokens) < length:
            model.engine.step()
        assert model.engine.speculation.drafter.draft({sequence: len(expected)}) == {sequence: expected}


@pytest.mark.slow
def test_a_draft_model_under_a_grammar(monkeypatch):
    always_draft(monkeypatch, 3)
    options = {"temperature": 0, "seed": 0, "grammar": "root ::= [a-z ]{40}"}
    with load(devices=1, parallel=1) as whole, load(parallel=1, draft=LLAMA) as model:
        model.warm_up()
        assert ids(model.generate(TOKENS[:9], 12, **options)) == ids(whole.generate(TOKENS[:9], 12, **options))
        assert model.engine.speculation.accepted
