from contextlib import closing
from dataclasses import replace
from itertools import combinations

import pytest

from vkinfer.gpu import memory
from vkinfer.gpu.api import OutOfMemory, vk
from vkinfer.gpu.memory import Arena

MIB = 1 << 20


def test_buffers_are_aligned_and_keep_their_own_bytes(host):
    sizes = [1, 255, 256, 257, 10 * MIB, 0, 10 * MIB + 1, 3, 17 * MIB, 4]
    buffers = [host.allocate(size) for size in sizes]
    for mark, buffer in enumerate(buffers):
        buffer.view()[:] = mark
    assert [buffer.view().size for buffer in buffers] == sizes
    assert all((buffer.view() == mark).all() for mark, buffer in enumerate(buffers))
    assert all(buffer.address % 16 == 0 for buffer in buffers)
    assert len({buffer.address for buffer in buffers}) == len(sizes)
    assert not any(a.overlaps(b) for a, b in combinations(buffers, 2))


def test_small_buffers_share_a_block_and_fill_earlier_ones(local):
    first, large, last = (local.allocate(size) for size in (100, 40 * MIB, 100))
    assert first.block is last.block is not large.block


def test_an_expected_total_is_one_block_that_fits_closely(device):
    with closing(Arena(device, expected=50 * MIB)) as arena:
        assert len({arena.allocate(10 * MIB).block for _ in range(5)}) == 1
        assert arena.size == 50 * MIB
    assert arena.size == 0


def test_blocks_stay_within_the_device_s_largest_allocation(device):
    device.description = replace(device.description, max_allocation=32 * MIB)
    with closing(Arena(device, expected=84 * MIB)) as arena:
        blocks = dict.fromkeys(arena.allocate(4 * MIB).block for _ in range(21))
        assert [block.size // MIB for block in blocks] == [32, 32, 20]
        with pytest.raises(OutOfMemory, match=r"33 MiB is needed.*largest is 32"):
            arena.allocate(33 * MIB)


def test_a_refused_allocation_is_an_error_that_the_arena_survives(host, monkeypatch):
    create = memory.create

    def without_memory(function, kind, *arguments):
        refuse = (lambda *_: vk.VK_ERROR_OUT_OF_DEVICE_MEMORY) if kind == "VkDeviceMemory" else None
        return create(refuse or function, kind, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(memory, "create", without_memory)
        with pytest.raises(OutOfMemory, match="smaller model"):
            host.allocate(100)
    assert host.size == 0
    assert host.allocate(100).view().size == 100


def test_a_part_is_a_range_of_its_buffer(host):
    host.allocate(1)
    buffer = host.allocate(100)
    buffer.view()[:] = range(100)
    part = buffer.part(10).part(20, 5)
    assert part.view().tolist() == [30, 31, 32, 33, 34]
    assert part.address == buffer.address + 30
    assert [part.overlaps(buffer.part(start, 5)) for start in (25, 26, 34, 35)] == [False, True, True, False]
    with pytest.raises(AssertionError):
        buffer.part(96, 5)
