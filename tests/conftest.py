"""In every test, each kernel's SPIR-V is valid, no barrier is missing, and the validation layer is silent."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

os.environ.setdefault("VKINFER_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "vkinfer"))
os.environ["OLLAMA_MODELS"] = str(Path(__file__).parent / "absent")  # the user's own models stay out of the tests


def moves_a_pointer_back(code):
    """Whether a pointer gets a negative constant index, which lavapipe takes and a GPU may not: see docs/slang.md."""
    op_constant, op_ptr_access_chain = 43, 67
    words, at, negative = np.frombuffer(code, np.uint32).tolist(), 5, set()
    while at < len(words):
        length, op = divmod(words[at], 1 << 16)
        if op == op_constant and words[at + length - 1] >> 31:
            negative.add(words[at + 2])
        if op == op_ptr_access_chain and words[at + 4] in negative:
            return True
        at += length
    return False


@pytest.fixture(autouse=True, scope="session")
def valid_spirv():
    from vkinfer.gpu import pipelines

    validator = shutil.which("spirv-val")

    def validated(*arguments, last_edit=pipelines.preserving_subnormals):
        code = last_edit(*arguments)
        assert not moves_a_pointer_back(code)
        if validator:
            result = subprocess.run([validator, "--target-env", "vulkan1.2", "-"], input=code, capture_output=True)
            assert result.returncode == 0, result.stderr.decode()
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipelines, "preserving_subnormals", validated)
        yield


@pytest.fixture(autouse=True, scope="session")
def reordering_cpu():
    """A GPU may run the commands between two barriers in any order, but lavapipe runs them as they were recorded.

    Recording them backwards there makes a missing barrier give a wrong result every time.
    """
    from vkinfer.gpu import program
    from vkinfer.gpu.commands import barriers
    from vkinfer.gpu.description import Kind

    def backwards(self, part, first, record=program.Program._record):
        if self._device.description.kind != Kind.CPU or self._timestamps is not None:
            return record(self, part, first)
        runs = [[]]
        waves = barriers(replace(piece.stage, waits=False) for piece in part)  # a counter needs this order too
        for piece, waits in zip(part, waves, strict=True):
            runs += [[]] * waits
            runs[-1].insert(0, piece._replace(stage=replace(piece.stage, commands=piece.stage.commands[::-1])))
        return record(self, [piece for run in runs for piece in run], first)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program.Program, "_record", backwards)
        yield


@pytest.fixture(autouse=True)
def silent_validation_layer():
    yield
    if instance := sys.modules.get("vkinfer.gpu.instance"):
        messages, instance.validation_messages[:] = instance.validation_messages[:], []
        assert messages == []
