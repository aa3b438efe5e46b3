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

from tests.engine.models import CONTEXT, DATA, TOLERANCE, fixture, load, track_blocks
from tests.rig import error, open_rig
from vkinfer import VkinferError, VkinferWarning
from vkinfer.arch.families import architectures
from vkinfer.engine.plan import USEFUL_CONTEXT, USUAL_CONTEXT, Appetite, Budget
from vkinfer.engine.plan import plan as plan_on
from vkinfer.engine.steps import all_shapes
from vkinfer.engine.survey import Survey
from vkinfer.files.gguf import GgufFile, Metadata, Tensor, read_gguf
from vkinfer.gpu.memory import Buffer
from vkinfer.ops import weights
from vkinfer.ops.batch import PAGE
from vkinfer.ops.sample import sample
from vkinfer.ops.step import Step
from vkinfer.ops.weights import Use, WeightLoader

MIB, GIB = 1 << 20, 1 << 30


def plan(survey, budget, ctx, parallel=1):
    return plan_on(survey, budget, Appetite(128, 2048, 1024), ctx, parallel)


def surveyed(name):
    shape, tensors = shapes.SHAPES[name], {}
    for tensor, dims in shapes.tensors(shape).items():
        kind = synth.type_of(shape, "q4_k_m", tensor, dims)
        size = math.prod(dims) // GGML_QUANT_SIZES[kind][0] * GGML_QUANT_SIZES[kind][1]
        data = (
            np.ones(size // 4, np.float32).view(np.uint8)
            if len(dims) == 1 or size < 1 << 19
            else np.broadcast_to(np.uint8(0), size)
        )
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
    assert planned.context == (USUAL_CONTEXT + PAGE) * (2 * 32 * 8 * 128 * 2 + 4)


def test_the_context_shrinks_before_anything_but_embeddings_moves(dense):
    planned = plan(dense, Budget(6 * GIB, 64 * GIB), None)
    assert 8192 < planned.ctx < 16384
    assert set(planned.hosted) <= {Use.LOOKUP}
    assert f"context is {planned.ctx} tokens" in planned.notes[0]
    assert plan(dense, Budget(6 * GIB, 64 * GIB), planned.ctx).ctx == planned.ctx
    with pytest.raises(VkinferError, match=rf"needs 4,112 MiB, and only {planned.ctx} fit.*--ctx"):
        plan(dense, Budget(6 * GIB, 64 * GIB), 32768)


def test_embeddings_and_experts_move_first_and_the_cost_is_told(sparse):
    planned = plan(sparse, Budget(8 * GIB, 64 * GIB), None)
    assert (planned.ctx, set(planned.hosted)) == (USEFUL_CONTEXT, {Use.LOOKUP, Use.EXPERTS})
    assert f"caches {planned.expert_cache.slots} of the 128 experts in each of 48 layers" in planned.notes[-1]
    tight = plan(sparse, Budget(GIB, 64 * GIB), None)
    read = tight.hosted[Use.EXPERTS] / 16 + tight.hosted[Use.MATRIX]
    assert tight.expert_cache is None and f"Each token reads {read / MIB:,.0f} MiB" in tight.notes[-1]


def test_the_expert_cache_gets_all_that_is_spare_and_prompts_get_long_steps(sparse):
    planned = plan(sparse, Budget(8 * GIB, 64 * GIB), None)
    assert planned.hosted[Use.EXPERTS] == sparse.weights(Use.EXPERTS) and planned.limits.rows == 4096
    assert planned.weights + planned.context + planned.working == 8 * GIB
    assert planned.expert_cache.slots == 128 * planned.scratch // sparse.weights(Use.EXPERTS) > 50


@pytest.mark.parametrize(("device", "host", "layers"), [(17, 64, range(8, 16)), (8, 16, range(32, 36)), (8, 11, [29])])
def test_fewer_layers_are_cached_if_little_is_missing_or_the_host_is_small(sparse, device, host, layers):
    planned = plan(sparse, Budget(device * GIB, host * GIB), None)
    assert planned.expert_cache.layers in layers and planned.hosted.total() <= host * GIB


@pytest.mark.parametrize("budget", [Budget(8 * GIB, 4 * GIB), Budget(100 * MIB, None)], ids=str)
def test_it_is_refused_with_the_figures_where_that_fails_too(sparse, budget):
    with pytest.raises(VkinferError, match=rf"needs 17,\d+ MiB for weights.*There are {budget.device // MIB:,} MiB"):
        plan(sparse, budget, None)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.integers(GIB, 32 * GIB), st.none() | st.integers(1, 2048), st.none() | st.integers(1, 256))
def test_a_plan_stays_in_its_budget_and_loses_no_weights(sparse, size, wanted, parallel):
    planned, alone = (plan(sparse, Budget(size, None), wanted, count) for count in (parallel, 1))
    assert planned.weights + sparse.bytes(planned.pools) + planned.working <= size
    assert (planned.ctx, planned.hosted) == (alone.ctx, alone.hosted)
    assert planned.pools.pages * PAGE > planned.ctx and planned.limits.rows >= 2 * planned.limits.parallel
    assert planned.weights + planned.hosted.total() == sparse.weights()
    assert planned.ctx == wanted or wanted is None
    assert planned.scratch >= sparse.scratch(planned.limits.rows, planned.limits.parallel)


def test_windows_and_shared_caches_take_no_more_than_they_need():
    survey = surveyed("gemma4-e4b")
    assert survey.bytes(survey.pools(32768, 512)) - survey.bytes(survey.pools(4096, 512)) == 28672 * (
        4 * 2 * 2 * 512 * 2 + 4
    )  # four global layers


def test_a_server_holds_little_before_its_first_request(dense):
    planned = plan(dense, Budget(80 * GIB, 0), None, 256)
    assert (planned.limits.parallel, planned.limits.rows) == (256, 2048) and planned.working < 1.5 * GIB


class Tally:
    """An arena that has no memory."""

    size = address = 0

    def allocate(self, size, use=None):
        self.size += -(-size // 256) * 256
        return Buffer(self, self.size, size)


@pytest.mark.parametrize("needs", [None, "fragments"])
@pytest.mark.parametrize(
    "name", [name for name, shape in shapes.SHAPES.items() if shape.arch in architectures() and "70b" not in name]
)
def test_no_step_takes_more_scratch_memory_than_was_planned(name, needs):
    survey = surveyed(name)
    planned, network = plan(survey, Budget(140 * GIB, 0), 4096, 256), survey.build(WeightLoader(Tally().allocate))
    network.layers = network.layers[-6:]  # layers reuse each other's memory
    largest = [shape for shape in all_shapes(planned.limits, 4096, False) if shape.rows == planned.limits.rows][-1]
    with open_rig(needs=needs) as rig:
        rig.workspace.scratch, layout = Tally(), network.batch_layout(largest, 32, True, 66)
        step = Step(rig.workspace, layout, Tally().allocate(layout.size), Tally().allocate(4))
        sample(step, network.forward(step))
        assert (
            planned.scratch / 3 < rig.workspace.scratch.size + (32 << 20)
            and rig.workspace.scratch.size <= planned.scratch
        )


def test_a_context_of_zero_is_the_trained_one_even_past_the_usual_limit(dense, monkeypatch):
    monkeypatch.setattr("vkinfer.engine.plan.USUAL_CONTEXT", 4096)
    assert [plan(dense, Budget(80 * GIB, 0), wanted).ctx for wanted in (None, 0)] == [4096, 32768]


def test_more_than_the_trained_context_draws_a_note(dense):
    assert "trained on 32768" in plan(dense, Budget(80 * GIB, 0), 32769).notes[0]


@pytest.mark.parametrize(("name", "wanted"), [("llama", -1), ("llama", 1 << 22), ("gpt2", 257)])
def test_an_impossible_context_is_refused(name, wanted):
    with pytest.raises(VkinferError, match="must be from 1"):
        plan(Survey(read_gguf(DATA / f"{name}.gguf"), "f16"), Budget(80 * GIB, 0), wanted)


def test_a_model_runs_from_host_memory_and_in_many_buffers(monkeypatch):
    path, tokens, expected = fixture("mixtral")
    monkeypatch.setattr(weights, "PART_BYTES", 36_000)  # two of the eight experts, or most of the embeddings
    survey = Survey(read_gguf(path), "f16")
    cap = (32 << 20) + survey.scratch(512, 16) + survey.bytes(survey.pools(CONTEXT, 512)) + survey.weights() // 2
    held = track_blocks(monkeypatch)
    with pytest.warns(VkinferWarning, match="embeddings, .* of experts"), load(path, max_memory=cap) as model:
        assert max(error(model.logits(tokens, chunk), expected) for chunk in (1, None)) <= TOLERANCE
        assert 0 < sum(held.values()) <= cap
