"""Numbers and devices that go wrong, and resources that must not leak."""

import gc
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from tests.engine.models import LLAMA, LOGITS, TOKENS, TOLERANCE, ids, llama_tensors, load, write_variation
from tests.engine.reference import Reference
from tests.rig import best_device, error
from tests.scripted import write_scripted
from vkinfer import VkinferError
from vkinfer.engine import runner
from vkinfer.engine.settings import LoadSettings
from vkinfer.files.gguf import read_gguf
from vkinfer.gpu import device, memory, pipelines, program
from vkinfer.gpu.api import lib, vk
from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.description import Kind
from vkinfer.loading import load_model

OPPOSITES = {"vkAllocateMemory": "vkFreeMemory", "vkAllocateCommandBuffers": "vkFreeCommandBuffers"}
OPPOSITES |= {"vkCreateComputePipelines": "vkDestroyPipeline"}
OPPOSITES |= {f"vkCreate{kind}": f"vkDestroy{kind}" for kind in ("Device", "Buffer", "ShaderModule", "PipelineCache")}


class Driver:
    """Stands between vkinfer and Vulkan. It counts the calls that succeed, and fails those that it is told to."""

    def __init__(self):
        self.calls, self.faults = Counter(), {}

    def __getattr__(self, name):
        if not name.startswith("vk"):
            return getattr(lib, name)

        def call(*arguments):
            after, result = self.faults.get(name, (np.inf, 0))
            if self.calls[name] >= after:
                return result
            if name != "vkFreeMemory" or arguments[1]:
                self.calls[name] += arguments[2] if name == "vkFreeCommandBuffers" else 1
            return getattr(lib, name)(*arguments)

        return call

    def alive(self):
        return {made: count for made, freed in OPPOSITES.items() if (count := self.calls[made] - self.calls[freed])}


@pytest.fixture
def driver(monkeypatch):
    gc.collect()  # so that no earlier test's model is closed under its eyes
    driver = Driver()
    for module in (device, memory, pipelines, program):
        monkeypatch.setattr(module, "lib", driver)
    return driver


def test_activations_beyond_f16_give_the_right_logits(tmp_path):
    name = "blk.0.ffn_norm.weight"
    path = write_variation(tmp_path / "model.gguf", {name: 3000 * llama_tensors()[name]})
    expected = Reference(path).logits(TOKENS)  # a hidden value is a product of two, and so in the millions
    assert error(expected, LOGITS) > 10 * TOLERANCE
    with load(path) as model:
        assert max(error(model.logits(TOKENS, chunk), expected) for chunk in (1, None)) <= TOLERANCE


def test_an_allocation_that_fails_is_an_error_and_leaves_nothing_behind(driver):
    load(LLAMA).close()  # the first load of all also probes the device
    before = driver.calls["vkAllocateMemory"]
    with load(LLAMA):
        allocations = driver.calls["vkAllocateMemory"] - before
    for successes in range(allocations):
        driver.faults["vkAllocateMemory"] = (
            driver.calls["vkAllocateMemory"] + successes,
            vk.VK_ERROR_OUT_OF_DEVICE_MEMORY,
        )
        with pytest.raises(VkinferError, match="out of memory"):
            load(LLAMA)
        assert driver.alive() == {}


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkWaitSemaphores"])
def test_a_lost_device_is_an_error_and_the_model_still_closes(driver, function):
    with load(LLAMA) as model:
        stream = model.generate(TOKENS[:5], 20, temperature=0)
        next(stream)
        driver.faults[function] = 0, vk.VK_ERROR_DEVICE_LOST
        with pytest.raises(VkinferError, match="GPU was lost"):
            list(stream)
    assert driver.alive() == {}


def test_a_slow_device_gets_a_prefill_in_many_submissions(driver, monkeypatch):
    monkeypatch.setattr(Capabilities, "submission_flops", 1e7)
    with load(LLAMA) as model:
        before = driver.calls["vkQueueSubmit"]
        assert error(model.logits(TOKENS), LOGITS) <= TOLERANCE
        assert driver.calls["vkQueueSubmit"] - before >= 8


def test_stages_are_cut_for_the_depth_that_a_step_has(driver, monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_DEPTH", 16)
    with load(LLAMA) as model:
        whole = model.logits(TOKENS, 16)
    monkeypatch.setattr(Capabilities, "submission_flops", 5e4)
    with load(LLAMA) as model:
        model.device.capabilities = replace(model.device.capabilities, cores=1)
        counts, rows = [driver.calls["vkQueueSubmit"]], []
        for logits in model.engine.logits(list(TOKENS), 16):
            counts.append(driver.calls["vkQueueSubmit"])
            rows.append(logits)
    assert error(np.concatenate(rows), whole) <= TOLERANCE
    assert driver.calls["vkCmdDispatchBase"] > 0 and driver.alive() == {}
    if best_device().kind == Kind.CPU:  # on a GPU, even the shallow step is cut into single workgroups
        assert counts[2] - counts[1] < counts[-2] - counts[-3]


def test_loading_and_closing_leaks_nothing(driver):
    objects = []
    for _ in range(6):
        with load(LLAMA) as model:
            ids(model.generate(TOKENS[:5], 2))
        del model
        gc.collect()
        objects.append(len(gc.get_objects()))
        assert driver.alive() == {}
    assert objects[-1] - objects[2] < 30


def test_a_long_generation_allocates_nothing(driver, tmp_path):
    write_scripted(tmp_path / "model.gguf", [b"a", b"b", b"a"])
    with load(tmp_path / "model.gguf", 256) as model:
        stream = model.generate("b")
        assert len(list(islice(stream, 10))) == 10
        before = {name: driver.calls[name] for name in OPPOSITES}
        assert len(list(stream)) == 245
        assert {name: driver.calls[name] for name in OPPOSITES} == before


@pytest.mark.parametrize("keep", [0, 0.5, 1], ids=["emptied", "cut short", "rewritten"])
def test_a_file_that_is_overwritten_during_the_upload_is_refused(keep, tmp_path):
    path, content = tmp_path / "model.gguf", LLAMA.read_bytes()
    path.write_bytes(content)

    def overwrite(task, done, total):
        if task == "Loading weights" and not done:
            path.write_bytes(content[: int(keep * len(content))])

    with pytest.raises(VkinferError, match="changed while it was loading"):
        load_model(read_gguf(path), LoadSettings(96), best_device().index, overwrite)
