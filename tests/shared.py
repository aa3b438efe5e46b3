"""Public test data, kept in a folder `shared` beside the checkout. Tests that need it skip without it."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("VKINFER_SHARED") or Path(__file__).parents[2] / "shared")


def shared_file(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path
