"""The memory plan: on a full-size model that holds no data, and on a tiny one that really runs."""

import math
from pathlib import Path

import numpy as np
import pytest
import shapes
import synth
from gguf import GGML_QUANT_SIZES
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.models import CONTEXT, DATA, TOLERANCE, fixture, load
from tests.rig import error
from vkinfer import VkinferError, VkinferWarning
from vkinfer.engine.plan import USEFUL_CONTEXT, USUAL_CONTEXT, Budget, Survey, plan
from vkinfer.files.gguf import GgufFile, Metadata, Tensor, read_gguf
from vkinfer.ops import weights
from vkinfer.ops.weights import Use

MIB, GIB = 1 << 20, 1 << 30


def surveyed(name):
    shape, tensors = shapes.SHAPES[name], {}
    for tensor, dims in shapes.tensors(shape).items():
        kind = synth.type_of(shape, "q4_k_m", tensor, dims)
        size = math.prod(dims) // GGML_QUANT_SIZES[kind][0] * GGML_QUANT_SIZES[kind][1]
        data = np.ones(dims, np.float32).view(np.uint8) if len(dims) == 1 else np.broadcast_to(np.uint8(0), size)
        tensors[tensor] = Tensor(tensor, dims, kind, data)
    values = {f"{shape.arch}.{k}": np.array(v) if isinstance(v, list) else v for k, v in shapes.metadata(shape).items()}
    return Survey(GgufFile(Path(name), Metadata(values | {"general.architecture": shape.arch}), tensors, 0), "f16")


@pytest.fixture(scope="module")
def dense():
    return surveyed("llama3-8b")


@pytest.fixture(scope="module")
def sparse():
    return surveyed("qwen3-30b-a3b")


def test_everything_fits_on_a_large_device(dense):
    planned = plan(dense, Budget(80 * GIB, 0), None)
    assert (planned.ctx, planned.hosted, planned.notes) == (USUAL_CONTEXT, {}, [])
    assert planned.state == USUAL_CONTEXT * (2 * 32 * 8 * 128 * 2 + 4)


def test_the_context_shrinks_before_anything_but_embeddings_moves(dense):
    planned = plan(dense, Budget(6 * GIB, 64 * GIB), None)
    assert 8192 < planned.ctx < 16384
    assert set(planned.hosted) <= {Use.LOOKUP}
    assert f"context is {planned.ctx} tokens" in planned.notes[0]
    assert plan(dense, Budget(6 * GIB, 64 * GIB), planned.ctx).ctx == planned.ctx
    with pytest.raises(VkinferError, match=rf"needs 4,096 MiB, and only {planned.ctx} fit.*--ctx"):
        plan(dense, Budget(6 * GIB, 64 * GIB), 32768)


def test_embeddings_and_experts_move_first_and_the_cost_is_told(sparse):
    planned = plan(sparse, Budget(8 * GIB, 64 * GIB), None)
    assert (planned.ctx, set(planned.hosted)) == (USEFUL_CONTEXT, {Use.LOOKUP, Use.EXPERTS})
    assert f"Each token reads {planned.hosted[Use.EXPERTS] / 16 / MIB:.0f} MiB" in planned.notes[-1]


@pytest.mark.parametrize("budget", [Budget(8 * GIB, 4 * GIB), Budget(100 * MIB, None)], ids=str)
def test_it_is_refused_with_the_figures_where_that_fails_too(sparse, budget):
    with pytest.raises(VkinferError, match=rf"needs 17,\d+ MiB for weights.*There are {budget.device // MIB:,} MiB"):
        plan(sparse, budget, None)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.integers(GIB, 32 * GIB), st.none() | st.integers(1, 2048))
def test_a_plan_stays_in_its_budget_and_loses_no_weights(sparse, size, wanted):
    planned = plan(sparse, Budget(size, None), wanted)
    assert planned.weights + planned.state + planned.working <= size
    assert planned.weights + planned.hosted.total() == sparse.weights()
    assert planned.ctx == wanted or wanted is None


def test_windows_and_shared_caches_take_no_more_than_they_need():
    survey = surveyed("gemma4-e4b")
    assert survey.state(30000) - survey.state(3000) == 27000 * (4 * 2 * 2 * 512 * 2 + 4)  # four global layers


def test_more_than_the_trained_context_draws_a_note(dense):
    assert "trained on 32768" in plan(dense, Budget(80 * GIB, 0), 32769).notes[0]


@pytest.mark.parametrize(("name", "wanted"), [("llama", 0), ("llama", -1), ("llama", 1 << 22), ("gpt2", 257)])
def test_an_impossible_context_is_refused(name, wanted):
    with pytest.raises(VkinferError, match="must be from 1"):
        plan(Survey(read_gguf(DATA / f"{name}.gguf"), "f16"), Budget(80 * GIB, 0), wanted)


def test_a_model_runs_from_host_memory_and_in_many_buffers(monkeypatch):
    path, tokens, expected = fixture("mixtral")
    monkeypatch.setattr(weights, "PART_BYTES", 36_000)  # two of the eight experts, or most of the embeddings
    survey = Survey(read_gguf(path), "f16")
    cap = survey.working + survey.state(CONTEXT) + survey.weights() // 2
    with pytest.warns(VkinferWarning, match="embeddings, .* of experts"), load(path, max_memory=cap) as model:
        assert max(error(model.logits(tokens, chunk), expected) for chunk in (1, None)) <= TOLERANCE
        assert model.runner.device_bytes <= cap
