import csv
import json
import statistics

import pytest

from tests.engine.models import CONTEXT, DATA
from tests.engine.test_expert_cache import force_cache
from vkinfer.engine.survey import Survey
from vkinfer.files.gguf import read_gguf
from vkinfer.ops.weights import Use


def test_json_has_an_object_for_each_test(vkinfer, hello, prompts):
    outcome = vkinfer("bench", hello, "-p", "0,4,8", "-n", 3, "-d", "0,5", "-r", 2, "-o", "json")
    tests = json.loads(outcome.out)
    sizes = [(test["n_prompt"], test["n_gen"], test["n_depth"]) for test in tests]
    assert sizes == [(4, 0, 0), (8, 0, 0), (0, 3, 0), (4, 0, 5), (8, 0, 5), (0, 3, 5)]
    for test in tests:
        assert len(test["samples_ts"]) == 2 and "profile" not in test
        assert test["avg_ts"] == pytest.approx(statistics.mean(test["samples_ts"]))
        assert test["stddev_ts"] == pytest.approx(statistics.stdev(test["samples_ts"]))


def test_the_warm_up_is_not_reported(vkinfer, hello, monkeypatch):
    speeds = iter([1.0, 10.0, 20.0, 30.0])
    monkeypatch.setattr("vkinfer.measure.bench.tokens_per_second", lambda model, test: next(speeds))
    monkeypatch.setattr("vkinfer.measure.bench.warm_up_seconds", lambda model: 0)  # a GPU's goes on by the clock
    heading, rule, row = vkinfer("bench", hello, "-p", 0, "-d", 7, "-r", 3, "-o", "md").out.splitlines()
    assert row.endswith("| tg128 @ d7 | 20.00 ± 10.00 |")
    assert heading.count("|") == rule.count("|") == row.count("|")


def test_a_profile_comes_in_every_format(vkinfer, hello):
    def profiled(output):
        return vkinfer("bench", hello, "-p", 0, "-n", 2, "-r", 1, "--profile", "-o", output).out

    (test,) = json.loads(profiled("json"))
    kernels = {kernel["kernel"] for kernel in test["profile"]}
    assert "attention" in kernels
    assert sum(kernel["share"] for kernel in test["profile"]) == pytest.approx(1)
    assert {row["kernel"] for row in csv.DictReader(profiled("csv").splitlines())} == kernels
    table = profiled("table")
    assert all(text in table for text in (*kernels, "tg2", "GB/s", "TFLOPS"))


def test_several_sequences_are_timed_and_profiled(vkinfer, hello):
    flags = ("-p", 4, "-n", 2, "-r", 1, "--parallel", "1,3", "--profile", "-o", "json")
    tests = json.loads(vkinfer("bench", hello, *flags).out)
    assert [(test["n_gen"], test["n_parallel"]) for test in tests] == [(0, 1), (2, 1), (2, 3)]
    assert {"attention", "sample choose"} <= {kernel["kernel"] for kernel in tests[-1]["profile"]}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", "1,x"], "commas"),
        (["-d", -1], "commas"),
        (["-p", 0, "-n", 0], "nothing to measure"),
        (["-c", 100], "context of 514"),
        (["--parallel", "0"], "from 1"),
        (["-r", 0], "--repetitions"),
    ],
)
def test_bad_flags_are_refused(vkinfer, flags, cause):
    vkinfer("bench", "absent.gguf", *flags).assert_refused(cause)


@pytest.mark.slow
def test_an_expert_cache_shows_its_hits_and_bytes(vkinfer, monkeypatch):
    force_cache(monkeypatch, 0.7)
    path, flags = DATA / "mixtral.gguf", ("-p", 0, "-n", 7, "-r", 1, "-c", CONTEXT)
    (test,) = json.loads(vkinfer("bench", path, *flags, "--profile", "-o", "json").out)
    survey = Survey(read_gguf(path), "f16")
    used = survey.weights(Use.EXPERTS) * survey.expert_share
    assert 0 < test["expert_hit_rate"] < 1 and "copy experts" in [kernel["kernel"] for kernel in test["profile"]]
    assert test["bus_bytes_per_token"] == pytest.approx((1 - test["expert_hit_rate"]) * used)
    assert "expert hits" in vkinfer("bench", path, *flags).out
