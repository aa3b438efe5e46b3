from dataclasses import replace
from pathlib import Path

import pytest

from tests.gpu import described as d
from tests.gpu.described import under
from vkinfer.gpu.capabilities import capabilities
from vkinfer.gpu.description import Driver, GpuGeneration
from vkinfer.gpu.quirks import QUIRKS

SHUFFLE, AMD_COOPMAT, SLOW_DOT = "amd-windows-f16-shuffle", "amd-emulated-coopmat", "emulated-int-dot"
INTEL_COOPMAT = "intel-slow-coopmat"


def named(value):
    return f"{value.name}, driver {int(value.driver)}" if hasattr(value, "driver") else ""


@pytest.mark.parametrize(
    ("device", "generation"),
    [
        (d.GCN, GpuGeneration.GCN),
        (d.RDNA1, GpuGeneration.RDNA1),
        (d.RDNA2, GpuGeneration.RDNA2),
        (d.RDNA3, GpuGeneration.RDNA3_OR_LATER),
        (d.UNKNOWN_AMD, GpuGeneration.UNKNOWN),
        (d.SKYLAKE, GpuGeneration.UNKNOWN),
        (d.DG1, GpuGeneration.XE1),
        (d.XE1, GpuGeneration.XE1),
        (d.XE2, GpuGeneration.XE2_OR_LATER),
        (d.PASCAL, GpuGeneration.BEFORE_TURING),
        (d.TURING, GpuGeneration.TURING),
        (d.ADA, GpuGeneration.AFTER_TURING),
        (d.APPLE, GpuGeneration.UNKNOWN),
        (d.ADRENO, GpuGeneration.UNKNOWN),
        (replace(d.ADRENO, subgroup_range=(64, 64)), GpuGeneration.UNKNOWN),
        (replace(d.LAVAPIPE, int_dot_accelerated=True), GpuGeneration.UNKNOWN),
    ],
    ids=named,
)
def test_generations_are_told_apart(device, generation):
    assert device.generation == generation


@pytest.mark.parametrize(
    ("device", "quirks"),
    [
        (d.GCN, {SLOW_DOT}),
        (d.RDNA1, {SLOW_DOT}),
        (d.RDNA2, set()),
        (d.RDNA3, set()),
        (under(Driver.AMD_PROPRIETARY, d.GCN), {SHUFFLE, AMD_COOPMAT, SLOW_DOT}),
        (under(Driver.AMD_PROPRIETARY, d.RDNA1), {SHUFFLE, AMD_COOPMAT, SLOW_DOT}),
        (under(Driver.AMD_PROPRIETARY, d.RDNA2), {SHUFFLE, AMD_COOPMAT}),
        (under(Driver.AMD_PROPRIETARY, d.UNKNOWN_AMD), {SHUFFLE, AMD_COOPMAT}),
        (under(Driver.AMD_PROPRIETARY, d.RDNA3), set()),
        (under(Driver.AMD_OPEN_SOURCE, d.RDNA2), {AMD_COOPMAT}),
        (under(Driver.AMD_OPEN_SOURCE, d.RDNA3), set()),
        (under(Driver.MOLTENVK, d.RDNA2), {"amd-moltenvk-subgroups"}),
        (d.SKYLAKE, {INTEL_COOPMAT}),
        (under(Driver.INTEL_WINDOWS, d.SKYLAKE), {INTEL_COOPMAT}),
        (d.XE1_INTEGRATED, {INTEL_COOPMAT}),
        (under(Driver.INTEL_WINDOWS, d.XE1_INTEGRATED), set()),
        (d.XE1, {INTEL_COOPMAT}),
        (under(Driver.INTEL_WINDOWS, d.XE1), {INTEL_COOPMAT}),
        (d.DG1, {INTEL_COOPMAT, "intel-dg1-overlap"}),
        (d.XE2, set()),
        (d.PASCAL, set()),
        (replace(d.PASCAL, device_id=d.DG1.device_id), set()),
        (d.TURING, {"turing-coopmat-attention"}),
        (d.ADA, set()),
        (d.APPLE, set()),
        (d.ADRENO, set()),
        (d.LAVAPIPE, {SLOW_DOT}),
    ],
    ids=named,
)
def test_a_device_gets_its_quirks_and_no_others(device, quirks):
    assert set(capabilities(device).quirks) == quirks


NO_MATRICES = {"coopmat": None, "matrix_attention": False, "bf16": False, "int8_coopmat": False}
EFFECTS = {
    SHUFFLE: {"half_shuffles": False},
    AMD_COOPMAT: NO_MATRICES,
    "amd-moltenvk-subgroups": {"subgroup_size": 1, **NO_MATRICES},
    "turing-coopmat-attention": {"matrix_attention": False},
    INTEL_COOPMAT: NO_MATRICES,
    "intel-dg1-overlap": {"overlapping_submissions": False},
    SLOW_DOT: {"int_dot": False},
    "flushed-f16-subnormals": {"subnormal_halves": False, "fp16": False, **NO_MATRICES},
}


@pytest.mark.parametrize("name", [quirk.name for quirk in QUIRKS])
def test_a_forced_quirk_takes_away_just_its_part(name):
    assert capabilities(d.ADA, forced=[name]) == replace(capabilities(d.ADA), quirks=(name,), **EFFECTS[name])


def test_the_manual_lists_every_quirk():
    manual = (Path(__file__).parents[2] / "docs" / "devices.md").read_text("utf-8")
    assert [quirk.name for quirk in QUIRKS if f"| `{quirk.name}` |" not in manual] == []
