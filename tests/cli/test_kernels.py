"""`vkinfer kernels`. A script stands in for the driver, so that nothing has to be compiled."""

import json

import pytest

from vkinfer.gpu.pipelines import Pipelines
from vkinfer.gpu.statistics import Statistics
from vkinfer.ops.weights import WeightLoader


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """It tells of the mat-vec in RADV's words, and of nothing else."""

    def statistics(pipelines, kernel):
        told = Statistics(64, {"VGPRs": 96, "Spilled VGPRs": 0, "LDS size": 8192})
        return told if kernel.path.stem == "matvec" else Statistics(None, {})

    monkeypatch.setattr(Pipelines, "_statistics", statistics)
    monkeypatch.delattr(WeightLoader, "upload")


def test_json_has_each_step_and_null_where_the_driver_is_silent(vkinfer, hello):
    kernels = json.loads(vkinfer("kernels", hello, "-o", "json").out)
    fields = "step stage kernel workgroups threads subgroup_size registers spills shared_memory"
    assert {" ".join(kernel) for kernel in kernels} == {fields}
    assert {"decode", "batch of 16", "prompt of 512"} <= {kernel["step"] for kernel in kernels}
    figures = {
        (each["kernel"] == "matvec", each["registers"], each["spills"], each["shared_memory"]) for each in kernels
    }
    assert figures == {(True, 96, 0, 8192), (False, None, None, None)}


def test_the_table_adds_every_figure_on_request(vkinfer, hello):
    plain, full = (vkinfer("kernels", hello, "-p", 0, "--parallel", 1, *flags).out for flags in ((), ("--all",)))
    assert "matvec" in plain and "prompt" not in plain and "VGPRs" not in plain
    assert "Spilled VGPRs=0" in full and "THREADS=" in full


@pytest.mark.parametrize(("flags", "word"), [(("-p", 0, "--parallel", 0), "nothing"), (("-p", 8192), "at most 4096")])
def test_impossible_steps_are_refused(vkinfer, hello, flags, word):
    vkinfer("kernels", hello, *flags).assert_refused(word)
