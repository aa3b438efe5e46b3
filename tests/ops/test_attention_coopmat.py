"""Attention on cooperative matrices of any order: the device's own, and other GPUs' in emulation."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.engine.models import LOGITS, load
from tests.engine.test_logits import assert_agrees
from tests.ops.test_attention import (
    HALVES,
    MIXED,
    PREFILL,
    check,
    check_batch,
    check_extremes,
    check_preparation,
    force,
)
from tests.ops.test_invariance import check_attention
from tests.rig import TEST_SHADERS, best_device, open_rig
from vkinfer.gpu import slang
from vkinfer.gpu.capabilities import capabilities
from vkinfer.gpu.description import MatrixShape
from vkinfer.ops.attention_tiles import Attention, CoopmatAttentionTile
from vkinfer.ops.batch import StepShape
from vkinfer.ops.kv_cache import Heads

pytestmark = pytest.mark.slow


class Interleaved(CoopmatAttentionTile):
    def kernel(self, workspace, constants):
        return super().kernel(workspace, constants | {"INTERLEAVED": True})


_AMD = CoopmatAttentionTile(MatrixShape(16, 16, 16), 2, 32, 32, True, 32)
EMULATED = {
    "RDNA3": Interleaved(**vars(_AMD)),
    "RDNA4": _AMD,
    "RDNA4, subgroups of 64": replace(_AMD, subgroups=1, keys=64, subgroup_size=64),
    "Xe2": CoopmatAttentionTile(MatrixShape(8, 16, 16), 2, 32, 16, False, 16),
    "Xe1": CoopmatAttentionTile(MatrixShape(8, 8, 16), 2, 32, 16, False, 8),
}


@contextmanager
def own_matrices(**changes):
    """The best tile for any order, even where the device has a kernel for its own order."""
    with open_rig(needs="coopmat") as rig:
        if not rig.capabilities.matrix_attention:
            pytest.skip("the device's matrices are not used for attention")
        force(rig, lambda problem: replace(problem.on_matrices(rig.workspace)[0], **changes))
        yield rig


@contextmanager
def emulated():
    """A rig on which a kernel may have subgroups of any size, and matrices of any shape."""
    with open_rig() as rig, pytest.MonkeyPatch.context() as patch:
        if not rig.capabilities.fp16:
            pytest.skip("the device has no fp16")
        patch.setattr(slang, "SEARCH_PATH", (TEST_SHADERS / "matrices", *slang.SEARCH_PATH))
        pipelines = rig.device.pipelines
        pipelines._description = replace(pipelines._description, can_pin_subgroup_size=False, unpinned_subgroup_size=0)
        yield rig


@pytest.mark.parametrize("name", EMULATED)
def test_with_another_gpus_matrices(name):
    with emulated() as rig:
        force(rig, lambda problem: EMULATED[name])
        check_batch(rig, Heads(6, 2, 32, window=100), "f16", StepShape(64, prompts=3), MIXED[1][3:], HALVES)


@pytest.mark.parametrize(
    ("heads", "kv_type", "changes"),
    [
        (Heads(7, 1, 40, window=25), "f16", {"holds_queries": False, "subgroups": 3, "value_dims": 32}),
        (Heads(2, 2, 32), "q8_0", {"value_dims": 16, "subgroups": 2}),
        (Heads(2, 1, 32), "q4_0", {}),
    ],
    ids=str,
)
def test_tiles_and_formats(heads, kv_type, changes):
    with own_matrices(**changes) as rig:
        check(rig, heads, kv_type, PREFILL, HALVES, 20)


@pytest.mark.parametrize("size", [64, 80, 128, 176, 256, 512])
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_large_heads(size, kv_type):
    with own_matrices() as rig:
        if rig.capabilities.cpu:
            pytest.skip("tiles of this size take minutes to compile on a CPU")
        check(rig, Heads(8, 2, size), kv_type, [(0, 150), (300, 200), (499, 1)], HALVES, 200)


def test_a_ragged_batch():
    with own_matrices() as rig:
        check_batch(rig, Heads(6, 2, 16), "f16", *MIXED, HALVES)


def test_capped_scores():
    with own_matrices() as rig:
        check_batch(rig, Heads(6, 2, 16, window=20), "f16", StepShape(64, prompts=1), [(9, 37)], HALVES, softcap=1.5)


def test_attention_both_ways():
    with own_matrices() as rig:
        check_batch(rig, Heads(6, 2, 16), "f16", StepShape(64, prompts=2), [(0, 37), (0, 9)], HALVES, causal=False)


def test_norms_gates_sinks_and_rope():
    with own_matrices() as rig:
        check_preparation(rig, 24, 16, "f16", 5)


def test_extreme_scores_and_values():
    with own_matrices() as rig:
        check_extremes(rig, 5, ["rising scores", "the largest values"])


def test_a_row_keeps_its_bits_in_any_step():
    with own_matrices() as rig:
        check_attention(rig, Heads(4, 2, 16 if rig.capabilities.cpu else 128, window=70))


def test_a_model_keeps_its_logits(monkeypatch):
    def default(problem, workspace):
        return [*problem.on_matrices(workspace), problem.scalar(workspace)][0]

    if (allowed := capabilities(best_device())).cpu or not allowed.matrix_attention:
        pytest.skip("it needs a GPU with matrices for attention: a CPU takes minutes to compile a model's")
    monkeypatch.setattr(Attention, "default", default)
    with load() as model:
        assert_agrees(model, LOGITS, chunks=(7, None))
