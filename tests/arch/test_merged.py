"""Layers that read one input give transformers' logits whether the file has them merged or apart."""

import numpy as np
import pytest

from tests.arch.variants import survey, tensors_of, worst_error, write
from tests.engine.models import TOLERANCE, fixture
from vkinfer import VkinferError

QKV = "attn_qkv", "attn_q", "attn_k", "attn_v"
QKV_GATE = "attn_qkv_gate", "attn_qkv", "attn_gate"
BETA_ALPHA = "ssm_beta_alpha", "ssm_beta", "ssm_alpha"
GATE_UP = "ffn_gate_up", "ffn_gate", "ffn_up"
EXPERTS = "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"
SHARED = "ffn_gate_up_shexp", "ffn_gate_shexp", "ffn_up_shexp"
STREAMS = [(f"hc_{kind}_down_inject", f"hc_{kind}_down", f"hc_{kind}_inject") for kind in ("attn", "ffn")]


def merging(name, merges, kinds=("weight", "bias")):
    """The changes that merge these layers, given as a list for each block."""
    tensors, changes = tensors_of(name), {}
    for block, groups in enumerate(merges):
        for merged, *parts in groups:
            for kind in kinds:
                names = [f"blk.{block}.{part}.{kind}" for part in parts]
                if kind == "weight" or names[0] in tensors:
                    rows = np.concatenate([tensors[part] for part in names], axis=-2 if kind == "weight" else -1)
                    changes |= dict.fromkeys(names) | {f"blk.{block}.{merged}.{kind}": rows}
    return changes


@pytest.mark.parametrize(
    ("name", "merges", "kinds"),
    [
        ("qwen35", [[QKV_GATE, BETA_ALPHA]] * 3, ("weight",)),
        ("qwen35", [[QKV_GATE], [BETA_ALPHA, GATE_UP], [], [QKV]], ("weight",)),
        ("qwen35moe", [[QKV_GATE, BETA_ALPHA, EXPERTS], [BETA_ALPHA, SHARED], [QKV_GATE], [QKV]], ("weight",)),
        ("qwen4exp", [[QKV_GATE, BETA_ALPHA, *STREAMS]] * 2 + [STREAMS[:1], [QKV, EXPERTS, *STREAMS]], ("weight",)),
        ("qwen2", [[QKV], [QKV, GATE_UP]], ("weight", "bias")),
        ("qwen2", [[QKV]], ("weight",)),
        ("gpt-oss", [[QKV, EXPERTS], [EXPERTS]], ("weight", "bias")),
    ],
    ids=[
        "qwen35",
        "qwen35 mixed",
        "qwen35moe mixed",
        "qwen4exp",
        "with biases",
        "with biases apart",
        "experts with biases",
    ],
)
@pytest.mark.slow
def test_merged_layers_give_the_same_logits(name, merges, kinds, tmp_path):
    path = write(tmp_path / "model.gguf", name, tensors=merging(name, merges, kinds))
    assert worst_error(path, *fixture(name)[1:]) <= (2e-2 if name == "gpt-oss" else TOLERANCE)


def test_a_merged_tensor_may_have_a_scale(tmp_path):
    changes = merging("qwen35", [[QKV_GATE]])
    changes["blk.0.attn_qkv_gate.weight"] *= 4
    changes["blk.0.attn_qkv_gate.scale"] = np.float32([0.25])
    path = write(tmp_path / "model.gguf", "qwen35", tensors=changes)
    assert worst_error(path, *fixture("qwen35")[1:], chunks=[None]) <= TOLERANCE


def test_qwen3_next_runs_with_its_first_converters_one_tensor_for_each_key_head(tmp_path):
    tensors, changes = tensors_of("qwen3next"), {}
    for block in ("blk.0", "blk.2"):
        names = f"{block}.attn_qkv.weight", f"{block}.attn_gate.weight"
        parts = *np.split(tensors[names[0]], [64, 128]), tensors[names[1]]
        grouped = np.concatenate([part.reshape(2, -1, 64) for part in parts], axis=1)
        changes |= dict.fromkeys(names) | {f"{block}.ssm_in.weight": grouped.reshape(-1, 64)}
    path = write(tmp_path / "model.gguf", "qwen3next", tensors=changes)
    assert worst_error(path, *fixture("qwen3next")[1:], chunks=[None]) <= TOLERANCE


def test_phi3_runs_with_its_gates_apart(tmp_path):
    gate, up = np.split(tensors_of("phi3")["blk.0.ffn_up.weight"], 2)
    path = write(tmp_path / "model.gguf", "phi3", tensors={"blk.0.ffn_gate.weight": gate, "blk.0.ffn_up.weight": up})
    assert worst_error(path, *fixture("phi3")[1:], chunks=[None]) <= TOLERANCE


def test_a_merged_tensor_of_the_wrong_size_is_named(tmp_path):
    changes = merging("qwen35", [[BETA_ALPHA]])
    changes["blk.0.ssm_beta_alpha.weight"] = changes["blk.0.ssm_beta_alpha.weight"][:-2]
    with pytest.raises(VkinferError, match=r"ssm_beta_alpha.*\(10, 64\).*\(12, 64\)"):
        survey(write(tmp_path / "model.gguf", "qwen35", tensors=changes))
