from dataclasses import replace

import pytest

from tests.engine.models import load
from vkinfer.ops.matmul import Matmul, PortableTile
from vkinfer.ops.matvec import Matvec


@pytest.fixture(scope="module")
def loaded():
    with load() as model:
        yield model


@pytest.fixture
def model(loaded):
    """The tiny Llama with an empty context. Loading builds pipelines, so a file's tests share one."""
    loaded.take_context()
    return loaded


@pytest.fixture
def small_tiles(monkeypatch):
    """For tests that need kernels of their own: on a CPU, these compile in a third of the default tiles' time."""

    def matmul(problem, workspace, default=Matmul.default):
        tile, capabilities = default(problem, workspace), workspace.capabilities
        if capabilities.cpu and isinstance(tile, PortableTile):
            return PortableTile(2 * max(8, capabilities.subgroup_size), 8, 1, 8, 1)
        return tile

    def matvec(problem, workspace, default=Matvec.default):
        tile = default(problem, workspace)
        return replace(tile, pairs=1) if workspace.capabilities.cpu else tile

    monkeypatch.setattr(Matmul, "default", matmul)
    monkeypatch.setattr(Matvec, "default", matvec)
