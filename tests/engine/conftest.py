import pytest

from tests.engine.models import load


@pytest.fixture(scope="module")
def loaded():
    with load() as model:
        yield model


@pytest.fixture
def model(loaded):
    """The tiny Llama with an empty context. Loading builds pipelines, so a file's tests share one."""
    loaded.take_context()
    return loaded
