"""Recording, submitting and timing."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.gpu.affine import affine
from vkinfer import VkinferError
from vkinfer.gpu.api import OutOfMemory, check, vk
from vkinfer.gpu.commands import Clear, Copy, Stage, Write
from vkinfer.gpu.pipelines import Pipelines
from vkinfer.gpu.program import Program, run_once

WORDS = 5000


@pytest.fixture
def words(host):
    buffer = host.allocate(4 * WORDS)
    buffer.view(np.uint32)[:] = np.arange(WORDS)
    return buffer


def chain(buffer, flops):
    """A stage for each of `flops`. Each needs the one before."""
    return [Stage("affine", [affine(buffer, buffer, index)], flops=int(work)) for index, work in enumerate(flops)]


def assert_ran(buffer, stages, times=1):
    expected = np.arange(WORDS, dtype=np.uint32)
    for index in list(range(stages)) * times:
        expected = 3 * expected + np.uint32(index)
    np.testing.assert_array_equal(buffer.view(np.uint32), expected)


def test_every_kind_of_command_sees_the_one_before(device, local, words):
    middle = local.allocate(words.size)
    commands = [
        Copy(words, middle),
        Clear(middle.part(8, 8)),
        Write(np.array([70, 71], np.uint32).tobytes(), middle.part(12)),
        affine(middle, middle, 1),
        Copy(middle, words),
    ]
    run_once(device, [Stage("", [command]) for command in commands])
    np.testing.assert_array_equal(words.view(np.uint32), 3 * np.array([0, 1, 0, 70, 71, *range(5, WORDS)]) + 1)


def test_a_program_is_recorded_once_and_queued_many_times(device, words):
    with closing(Program(device, chain(words, [0] * 3))) as program:
        numbers = [program.submit() for _ in range(4)]
        device.wait(numbers[-1])
    assert numbers == [1, 2, 3, 4]
    assert_ran(words, 3, times=4)


@pytest.mark.parametrize(
    ("shares", "submissions"),
    [([], 1), ([0.249] * 4, 1), ([0.25] * 5, 2), ([0.4] * 7, 4), ([2], 1), ([2, 2], 2), ([0.1, 2, 0.1, 0.1], 3)],
)
def test_work_is_split_into_bounded_submissions(device, words, shares, submissions):
    stages = chain(words, [share * device.capabilities.submission_flops for share in shares])
    with closing(Program(device, stages)) as program:
        last = program.submit()
        program.run()
    assert last == submissions
    assert_ran(words, len(shares), times=2)


def test_a_stage_that_is_too_long_runs_in_slices_and_has_one_time(device, words):
    device.capabilities = replace(device.capabilities, cores=2)
    stages = chain(words, [0, 20 * device.capabilities.submission_flops, 0])
    with closing(Program(device, stages, timed=True)) as program:
        program.run()
        assert len(program.command_buffers) >= 7 and len(program.seconds()) == 3
    assert_ran(words, 3)


def test_slices_are_right_on_a_driver_that_reuses_what_it_made_of_the_same_code(device, words, monkeypatch):
    """As NVIDIA's does. The flags of the first pipeline then count, and without that of a base, the base is ignored."""
    first_flags, create, record = {}, Pipelines._create, Program._record_command

    def reusing(pipelines, kernel, code, *rest):
        first_flags.setdefault(code, kernel.sliced)
        return create(pipelines, kernel, code, *rest)

    def recorded(program, commands, command):
        has_base = first_flags[device.pipelines._code(command.kernel)[0]]
        record(program, commands, command if has_base else replace(command, first=(0, 0, 0)))

    monkeypatch.setattr(Pipelines, "_create", reusing)
    monkeypatch.setattr(Program, "_record_command", recorded)
    device.capabilities = replace(device.capabilities, cores=2)
    run_once(device, chain(words, [0]))
    words.view(np.uint32)[:] = np.arange(WORDS)
    run_once(device, chain(words, [20 * device.capabilities.submission_flops]))
    assert_ran(words, 1)


def test_a_device_that_cannot_overlap_waits_after_each_submission(device, words, monkeypatch):
    device.capabilities = replace(device.capabilities, overlapping_submissions=False)
    waits, wait = [], device.wait
    monkeypatch.setattr(device, "wait", lambda *number: waits.append(wait(*number)))
    with closing(Program(device, chain(words, [device.capabilities.submission_flops] * 3))) as program:
        assert program.submit() == len(waits) == 3
        assert_ran(words, 3)


@pytest.mark.parametrize("share", [0, 1], ids=["one submission", "several"])
def test_every_stage_gets_a_time_in_each_run(device, words, share):
    with closing(
        Program(device, chain(words, [share * device.capabilities.submission_flops] * 3), timed=True)
    ) as timed:
        for _ in range(2):
            timed.run()
            seconds = timed.seconds()
            assert len(seconds) == 3
            assert min(seconds) >= 0 and sum(seconds) > 0
        tick = device.description.timestamp_nanoseconds
        device.description = replace(device.description, timestamp_nanoseconds=10 * tick)
        assert timed.seconds() == pytest.approx([10 * time for time in seconds])
    assert_ran(words, 3, times=2)


@pytest.mark.parametrize(
    ("result", "kind", "message"),
    [
        (vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, OutOfMemory, "out of memory"),
        (vk.VK_ERROR_OUT_OF_HOST_MEMORY, OutOfMemory, "out of memory"),
        (vk.VK_ERROR_DEVICE_LOST, VkinferError, "GPU was lost"),
        (vk.VK_ERROR_INCOMPATIBLE_DRIVER, VkinferError, "Install your GPU's Vulkan driver"),
        (vk.VK_ERROR_INITIALIZATION_FAILED, VkinferError, "error -3"),
    ],
)
def test_a_driver_s_failure_is_explained(result, kind, message):
    with pytest.raises(kind, match=message):
        check(result)
