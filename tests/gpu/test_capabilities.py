from dataclasses import replace

import pytest

from tests.gpu import described as d
from vkinfer import VkinferError
from vkinfer.gpu.capabilities import SWITCHES, Capabilities, capabilities, configured_capabilities
from vkinfer.gpu.description import MatrixShape

NO_MATRICES = {"int8_coopmat": False, "coopmat": None, "matrix_attention": False, "bf16": False}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for variable in ("VKINFER_DISABLE", "VKINFER_QUIRKS"):
        monkeypatch.delenv(variable, raising=False)


def test_a_recent_gpu_has_everything():
    assert capabilities(d.ADA) == Capabilities(
        subgroup_size=32,
        half_shuffles=True,
        fp16=True,
        bf16=True,
        int_dot=True,
        int8_coopmat=True,
        counters=True,
        coopmat=d.SQUARE,
        matrix_attention=True,
        overlapping_submissions=True,
        cpu=False,
        cores=128,
        shared_memory=d.ADA.shared_memory,
        max_threads=d.ADA.max_threads,
        quirks=(),
    )


@pytest.mark.parametrize(
    ("device", "size"),
    [
        (d.GCN, 64),
        (d.RDNA2, 32),
        (d.XE1, 32),
        (d.LAVAPIPE, 8),
        (replace(d.XE1, subgroup_range=(8, 16)), 16),
        (replace(d.ADRENO, can_pin_subgroup_size=True), 64),
        (d.ADRENO, 1),
        (replace(d.ADRENO, unpinned_subgroup_size=128), 128),
        (d.APPLE, 32),
        (d.INTEL_MAC, 1),
        (replace(d.RDNA2, can_pin_subgroup_size=False), 1),
        (replace(d.ADA, subgroup_shuffles=False), 1),
    ],
)
def test_subgroups_are_used_only_at_a_size_that_is_certain(device, size):
    assert capabilities(device).subgroup_size == size


def test_a_kernel_may_ask_for_any_size_that_can_be_pinned():
    sizes = [capabilities(device).subgroup_sizes for device in (d.XE1, d.XE2, d.RDNA3, d.GCN, d.ADA)]
    assert sizes == [(8, 16, 32), (16, 32), (32, 64), (64,), (32,)]
    assert capabilities(d.XE1, ["subgroups"]).subgroup_sizes == (1,)
    narrow = capabilities(replace(d.XE1, most_subgroups=64))
    assert [narrow.most_threads(size) for size in (0, 8, 16)] == [1024, 512, 1024]


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        (d.TURING, d.SQUARE),
        (replace(d.ADA, matrix_shapes=(MatrixShape(32, 32, 16), d.SQUARE)), d.SQUARE),
        (replace(d.ADA, matrix_shapes=(MatrixShape(16, 8, 8), MatrixShape(16, 8, 16))), MatrixShape(16, 8, 16)),
        (d.XE2, MatrixShape(8, 16, 16)),
        (d.XE1, None),
        (d.PASCAL, None),
        (replace(d.ADA, fp16=False), None),
    ],
)
def test_the_matrix_shape_is_one_that_the_device_reports(device, shape):
    assert capabilities(device).coopmat == shape


def test_a_smaller_device_gets_shorter_submissions():
    cpu, integrated, unknown, large = (capabilities(x).submission_flops for x in (d.LAVAPIPE, d.APPLE, d.XE2, d.ADA))
    assert 0 < cpu < integrated < unknown < large


def test_bf16_needs_the_shape_in_use_and_no_other():
    others = tuple(shape for shape in d.ADA.matrix_shapes if shape != d.SQUARE)
    assert capabilities(replace(d.ADA, bf16_shapes=(d.SQUARE,))).bf16
    assert not capabilities(replace(d.ADA, bf16_shapes=others)).bf16


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_takes_away_its_capability_and_what_needs_it(switch, monkeypatch):
    effects = {
        "coopmat": NO_MATRICES,
        "subgroups": {"subgroup_size": 1, **NO_MATRICES},
        "int-dot": {"int_dot": False},
        "fp16": {"fp16": False, **NO_MATRICES},
        "bf16": {"bf16": False},
        "int8-coopmat": {"int8_coopmat": False},
        "counters": {"counters": False},
        "slices": {"slices": False},
    }
    monkeypatch.setenv("VKINFER_DISABLE", switch)
    assert configured_capabilities(d.ADA) == replace(capabilities(d.ADA), **effects[switch]) != capabilities(d.ADA)


@pytest.mark.parametrize("text", ["int-dot,bf16", " BF16 , Int-Dot,", "bf16 int-dot bf16"])
def test_lists_are_read_leniently(text, monkeypatch):
    monkeypatch.setenv("VKINFER_DISABLE", text)
    monkeypatch.setenv("VKINFER_QUIRKS", "")
    assert configured_capabilities(d.ADA) == replace(capabilities(d.ADA), int_dot=False, bf16=False)


def test_forced_quirks_join_the_device_s_own(monkeypatch):
    monkeypatch.setenv("VKINFER_QUIRKS", "amd-windows-f16-shuffle")
    configured = configured_capabilities(d.TURING)
    assert configured.quirks == ("amd-windows-f16-shuffle", "turing-coopmat-attention")
    assert not configured.half_shuffles


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("VKINFER_DISABLE", "fp16,tensor-cores", "VKINFER_DISABLE names 'tensor-cores'.*coopmat, subgroups"),
        ("VKINFER_DISABLE", "emulated-int-dot", "VKINFER_DISABLE names 'emulated-int-dot'"),
        ("VKINFER_QUIRKS", "coopmat", "VKINFER_QUIRKS names 'coopmat'.*amd-windows-f16-shuffle"),
    ],
)
def test_an_unknown_name_is_an_error_that_lists_the_known(variable, text, message, monkeypatch):
    monkeypatch.setenv(variable, text)
    with pytest.raises(VkinferError, match=message):
        configured_capabilities(d.ADA)
