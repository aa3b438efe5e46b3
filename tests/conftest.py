"""Every kernel that any test compiles goes through spirv-val, and the validation layer must stay silent."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

os.environ.setdefault("VKINFER_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "vkinfer"))


@pytest.fixture(autouse=True, scope="session")
def valid_spirv():
    validator = shutil.which("spirv-val")
    if validator is None:
        yield
        return
    from vkinfer.gpu import pipelines

    def validated(*arguments, compile=pipelines.spirv):
        code = compile(*arguments)
        result = subprocess.run([validator, "--target-env", "vulkan1.2", "-"], input=code, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipelines, "spirv", validated)
        yield


@pytest.fixture(autouse=True)
def silent_validation_layer():
    yield
    if instance := sys.modules.get("vkinfer.gpu.instance"):
        messages, instance.validation_messages[:] = instance.validation_messages[:], []
        assert messages == []
