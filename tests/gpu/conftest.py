from contextlib import closing

import pytest

from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena


@pytest.fixture
def device():
    with closing(Device()) as opened:
        yield opened


@pytest.fixture
def host(device):
    with closing(Arena(device, host=True)) as arena:
        yield arena


@pytest.fixture
def local(device):
    with closing(Arena(device)) as arena:
        yield arena
