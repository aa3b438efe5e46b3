"""Machines that lack a driver or the validation layer. The loader reads its settings once, so each is a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("hidden", "validate", "message"),
    [
        (("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), "", "Install your GPU's Vulkan driver"),
        (("VK_LAYER_PATH", "VK_ADD_LAYER_PATH"), "1", "validation layer is not installed"),
    ],
)
def test_what_is_missing_is_named(hidden, validate, message, tmp_path):
    environment = os.environ | dict.fromkeys(hidden, str(tmp_path / "absent.json")) | {"VKINFER_VALIDATE": validate}
    command = [sys.executable, "-m", "vkinfer", "devices"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert message in " ".join(result.stderr.split())
    assert "Traceback" not in result.stderr
