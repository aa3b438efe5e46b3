from contextlib import closing

import numpy as np
import pytest

from tests.gpu.affine import affine
from vkinfer.gpu import transfer
from vkinfer.gpu.commands import Clear, Stage
from vkinfer.gpu.program import run_once
from vkinfer.gpu.transfer import Uploader, download

SLOT = 4096


@pytest.fixture
def uploader(device, monkeypatch):
    """With slots so small that a few kilobytes cross many boundaries."""
    monkeypatch.setattr(transfer, "SLOT_BYTES", SLOT)
    monkeypatch.setattr(transfer, "_COPY_GRAIN", 1000)
    with closing(Uploader(device)) as opened:
        yield opened


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(1, 256, size, dtype=np.uint8)


@pytest.mark.parametrize(
    "sizes",
    [[1], [SLOT - 1, 1], [SLOT, SLOT, SLOT], [SLOT + 1], [3, 5 * SLOT + 7, 0, 2], [SLOT - 16, 16, 17], [333] * 100],
    ids=lambda sizes: str(sizes[:4]),
)
def test_arrays_arrive_whole_and_touch_nothing_else(device, local, uploader, sizes):
    gap = 5
    whole = local.allocate(4 * (sum(sizes) + gap * len(sizes)))
    run_once(device, [Stage("clear", [Clear(whole)])])
    expected, offset = np.zeros(whole.size, np.uint8), 0
    for seed, size in enumerate(sizes):
        expected[offset : offset + size] = noise(size, seed)
        uploader.copy(noise(size, seed), whole.part(offset, size))
        offset += size + gap
    uploader.flush()
    np.testing.assert_array_equal(download(device, whole), expected)


def test_an_array_larger_than_both_real_slots(device, local):
    data = np.arange(2 * transfer.SLOT_BYTES // 4 + 1001, dtype=np.uint32)
    target = local.allocate(data.nbytes)
    with closing(Uploader(device)) as uploader:
        uploader.copy(data, target)
        uploader.flush()
    assert np.array_equal(download(device, target).view(np.uint32), data)


def test_a_strided_array_arrives_in_row_order_and_an_uploader_is_reusable(device, local, uploader):
    matrix = np.arange(3000, dtype=np.float32).reshape(50, 60)
    target = local.allocate(matrix.nbytes)
    for array in (matrix.T, matrix[::-1]):
        uploader.copy(array, target)
        uploader.flush()
        np.testing.assert_array_equal(download(device, target).view(np.float32).reshape(array.shape), array)


def test_conversions_run_on_the_device_among_plain_copies(device, local, uploader):
    expected = {}
    for seed, size in enumerate([SLOT, 100, 2000, 2000, SLOT, 4]):
        converted, copied = local.allocate(size), local.allocate(7)
        uploader.convert(noise(size, seed), lambda landed, target=converted: affine(landed, target, 1))
        uploader.copy(noise(7, seed), copied)
        expected |= {converted: 3 * noise(size, seed).view(np.uint32) + 1, copied: noise(7, seed)}
    uploader.flush()
    for buffer, values in expected.items():
        np.testing.assert_array_equal(download(device, buffer).view(values.dtype), values)


def test_a_download_waits_for_the_stages_before_it(device, local):
    buffer = local.allocate(4000)
    stages = [Stage("clear", [Clear(buffer)]), *(Stage("affine", [affine(buffer, buffer, 2)]) for _ in range(2))]
    assert download(device, buffer.part(400, 12), stages).view(np.uint32).tolist() == [8, 8, 8]
