"""Dividing a model among devices, on full-size models that hold no data."""

from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vkinfer
from tests.embedders import Tiny
from tests.engine import test_plan
from tests.engine.models import DATA, LLAMA
from tests.engine.test_plan import GIB, MIB
from tests.rig import best_device
from vkinfer import VkinferError
from vkinfer.engine.plan import DRIVER_BYTES, USUAL_CONTEXT, Appetite, Budget
from vkinfer.engine.settings import LoadSettings
from vkinfer.engine.split import divide, plan_split
from vkinfer.engine.survey import Survey
from vkinfer.files.gguf import read_gguf
from vkinfer.gpu.physical import PhysicalDevice
from vkinfer.loading import plan_for
from vkinfer.ops.weights import Use

surveyed = cache(test_plan.surveyed)


def plan(name, sizes, **options):
    budgets = [Budget(int(size), None) for size in sizes]
    return plan_split([surveyed(name)], LoadSettings(**options), budgets, Appetite(128, 1024, 1024), 0)[0]


def layers(planned):
    return [len(each.segment.blocks) for each in planned.segments]


def twice():
    return f"{best_device().index},{best_device().index}"


def test_weights_follow_free_memory_and_layers_follow_given_shares():
    planned = plan("llama3-8b", [24 * GIB, 8 * GIB])
    first, second = (each.weights for each in planned.segments)
    assert 2.8 < first / second < 4 and (planned.ctx, planned.notes) == (USUAL_CONTEXT, [])
    assert layers(plan("llama3-8b", [24 * GIB, 8 * GIB], tensor_split=(12, 20))) == [12, 20]
    assert layers(plan("llama3-8b", [8 * GIB] * 3, tensor_split=(1e-9, 1, 1e-9))) == [1, 30, 1]


def test_two_cards_hold_what_one_does_not_and_the_shorter_context_holds_for_both():
    planned = plan("qwen3-30b-a3b", [10 * GIB] * 2)
    assert set(planned.hosted) <= {Use.LOOKUP} and 8192 < planned.ctx < USUAL_CONTEXT
    assert [each.ctx for each in planned.segments] == [planned.ctx] * 2
    assert sum(f"context is {planned.ctx} tokens" in note for note in planned.notes) == 1
    with pytest.raises(VkinferError, match=r"Lower --ctx.*device with layers 1 to 31"):
        plan("llama3-8b", [6 * GIB] * 2, ctx=32768, tensor_split=(31, 1))


def test_layers_that_share_a_cache_stay_with_it():
    assert layers(plan("gemma4-e4b", [24 * GIB] * 2, tensor_split=(9, 1))) == [22, 20]


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["llama3-8b", "gemma4-e4b", "qwen3-30b-a3b"]),
    st.lists(st.integers(2 * GIB, 12 * GIB), min_size=2, max_size=4),
    st.none() | st.integers(1, 256),
)
def test_each_device_stays_in_its_budget(name, sizes, parallel):
    planned = plan(name, sizes, parallel=parallel)
    assert planned.limits.rows >= 2 * planned.limits.parallel
    for each, size in zip(planned.segments, sizes, strict=True):
        survey = surveyed(name).of_segment(each.segment)
        assert each.weights + survey.bytes(planned.pools) + each.working <= size
        assert all(has >= needs for has, needs in zip(planned.pools, survey.pools(planned.ctx, 128), strict=True))


@pytest.mark.parametrize("path", sorted(DATA.glob("*.npz")), ids=lambda path: path.stem)
def test_every_matrix_and_every_cache_is_on_one_device(path):
    whole = Survey(read_gguf(path.with_suffix(".gguf")), "f16")
    cuts = len(set(whole.network.first_blocks))
    segments = divide(whole, [1] * cuts, None)
    parts = list(map(whole.of_segment, segments))
    assert cuts > 1 and all(one.blocks.stop == other.blocks.start for one, other in pairwise(segments))
    for uses in ([Use.MATRIX], [Use.EXPERTS]):
        assert sum(part.weights(*uses) for part in parts) == whole.weights(*uses)
    assert not any(part.weights(Use.LOOKUP) for part in parts[1:])
    token_ids = (cuts - 1) * 4 * 128  # which each device's part of a page begins with
    assert sum(part.layout.page for part in parts) - token_ids == whole.layout.page
    assert sum(part.layout.window_page for part in parts) == whole.layout.window_page
    assert sum(part.layout.state for part in parts) == whole.layout.state


def test_a_gpu_that_is_named_twice_shares_its_memory_and_the_cap_holds_for_each(monkeypatch):
    monkeypatch.setattr(PhysicalDevice, "available_memory", lambda physical: (8 * GIB, 0))
    for cap, expected in ((None, 4 * GIB - DRIVER_BYTES), (500 * MIB, 500 * MIB)):
        budgets = plan_for(read_gguf(LLAMA), LoadSettings(max_memory=cap), twice())[1]
        assert [budget.device for budget in budgets] == [expected] * 2


@pytest.mark.parametrize(
    ("device", "shares", "message"),
    [
        ("{0},{0},{0}", None, "over 2 of the 3 devices at most"),
        ("{0},", None, "not a list of devices"),
        ("{0},77", None, "No device '77'"),
        ("{0},{0}", "1,1,1", "it has 3 and --device names 2"),
        ("{0}", (3, 1), "it has 2 and --device names 1"),
        *(("{0},{0}", bad, "a number above 0 for each device") for bad in ("1,0", "1;1", "nan,1", (1, -1), 3, "")),
    ],
)
def test_what_cannot_be_split_is_refused(device, shares, message):
    with pytest.raises(VkinferError, match=message):
        vkinfer.load(LLAMA, device=device.format(best_device().index), tensor_split=shares)


def test_an_embedding_model_takes_one_device(tmp_path):
    with pytest.raises(VkinferError, match="names several devices, and this takes one"):
        vkinfer.load(Tiny("bert", tmp_path).gguf(), device=twice())
