from dataclasses import replace
from itertools import permutations

import pytest

from tests.gpu import described as d
from tests.gpu.described import GIB, under
from vkinfer import VkinferError
from vkinfer.gpu.description import Driver
from vkinfer.gpu.ranking import choose, choose_several, rank


def installed(device, gibibytes, uuid=None):
    return replace(device, memory=gibibytes * GIB, uuid=uuid or device.name.encode())


def listed(*devices):
    return [replace(device, index=index) for index, device in enumerate(devices)]


def assert_ranked(*best_first):
    """In whatever order the loader lists them."""
    for order in permutations(best_first):
        assert [replace(device, index=0) for device in rank(listed(*order))] == list(best_first)


def test_kind_comes_before_memory():
    assert_ranked(installed(d.ADA, 24), installed(d.GCN, 4), installed(d.SKYLAKE, 64), installed(d.LAVAPIPE, 128))


@pytest.mark.parametrize(
    ("device", "drivers"),
    [
        (d.RDNA3, [Driver.RADV, Driver.AMD_OPEN_SOURCE, Driver.AMD_PROPRIETARY, Driver.DOZEN]),
        (d.XE2, [Driver.INTEL_MESA, Driver.INTEL_WINDOWS, Driver.DOZEN]),
        (d.ADA, [Driver.NVIDIA, Driver.NVK, Driver.DOZEN]),
    ],
)
def test_one_gpu_s_drivers_are_ranked_whatever_memory_they_report(device, drivers):
    assert_ranked(*(installed(under(driver, device), 8 + place) for place, driver in enumerate(drivers)))


def test_a_second_driver_comes_after_other_gpus_but_before_the_cpu():
    gpu = installed(d.ADA, 24)
    assert_ranked(gpu, installed(d.SKYLAKE, 8), under(Driver.NVK, gpu), installed(d.LAVAPIPE, 64))


def test_a_gpu_s_only_driver_is_not_held_against_it():
    assert_ranked(installed(under(Driver.AMD_PROPRIETARY, d.RDNA3), 24), installed(d.PASCAL, 8))


def test_dozen_is_the_last_gpu_even_under_a_uuid_of_its_own():
    layered = installed(under(Driver.DOZEN, d.ADA), 40, uuid=b"dozen")
    assert_ranked(installed(d.ADA, 24), layered, installed(d.LAVAPIPE, 64))


def test_gpus_that_share_a_uuid_under_moltenvk_are_still_different():
    assert_ranked(*(installed(under(Driver.MOLTENVK, gpu), 8, uuid=b"same") for gpu in (d.RDNA2, d.SKYLAKE)))


def test_equal_gpus_keep_the_loader_s_order():
    assert [device.index for device in rank(listed(installed(d.ADA, 24, b"b"), installed(d.ADA, 24, b"a")))] == [0, 1]


def test_a_driver_that_is_too_old_does_not_demote_its_rival():
    gpu = installed(under(Driver.NVK, d.ADA), 24)
    devices = listed(installed(d.SKYLAKE, 8), replace(under(Driver.NVIDIA, gpu), api_version=(1, 1)), gpu)
    assert [device.index for device in rank(devices)] == [2, 0]


MACHINE = listed(
    installed(d.LAVAPIPE, 64),
    installed(d.TURING, 8),
    installed(d.ADA, 24),
    replace(installed(d.GCN, 32), device_addresses=False),
)


@pytest.mark.parametrize(
    ("wanted", "index"),
    [(None, 2), (0, 0), ("0", 0), (" 1 ", 1), (2, 2), ("LLVM", 0), ("geforce", 2), ("2080", 1), ("rtx 20", 1)],
)
def test_a_device_is_chosen_by_index_or_by_part_of_its_name(wanted, index):
    assert choose(MACHINE, wanted).index == index


@pytest.mark.parametrize("wanted", [3, "radeon", 4, "40", -1, "voodoo"])
def test_a_device_that_is_absent_or_too_old_is_an_error_that_lists_them_all(wanted):
    with pytest.raises(VkinferError, match=rf"'{wanted}'.*0: llvmpipe; .*3: Radeon RX 580 \(too old\)"):
        choose(MACHINE, wanted)


@pytest.mark.parametrize(("wanted", "indices"), [(None, [2]), (1, [1]), ("2, 1", [2, 1]), ("llvm,2080,0", [0, 1, 0])])
def test_a_list_names_several_devices(wanted, indices):
    assert [device.index for device in choose_several(MACHINE, wanted)] == indices


def test_a_comma_in_a_name_makes_no_list():
    device = replace(d.LAVAPIPE, name="llvmpipe (LLVM 15.0.6, 256 bits)")
    assert choose_several([device], device.name) == [device]


def test_a_machine_without_a_usable_device():
    with pytest.raises(VkinferError, match=r"No device has Vulkan 1\.2"):
        choose([replace(d.GCN, api_version=(1, 1))], None)
