"""What would change a model's results is implemented or refused by name. What wouldn't is no obstacle."""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests.arch.variants import survey, write
from tests.engine.models import DATA
from vkinfer import VkinferError

HALVES = np.full(128, 0.5, np.float32)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen35", "prism.hadamard.version", 1),
        ("llama", "acme.rotation.block_size", 64),
        ("llama", "acme.folded", ["blk.0.attn_q.weight"]),
        ("llama", ".attention.invented_tomorrow", 3),
        ("llama", ".attention.max_alibi_bias", 8.0),
        ("llama", ".attention.clamp_kqv", 8.0),
        ("llama", ".attention.rope_pattern", [True, False]),
        ("llama", ".attention.temperature_scale", 0.1),
        ("llama", ".logit_scale", 8.0),
        ("llama", ".residual_scale", 0.22),
        ("llama", ".use_parallel_residual", True),
        ("llama", ".hidden_activation", "relu"),
        ("llama", ".num_loops", 2),
        ("llama", ".rope.freq_base_swa", 500.0),
        ("llama", ".rope.scaling.low_freq_factor", 1.0),
        ("granite", ".attention.sliding_window", 16),
        ("gemma3", ".attn_logit_softcapping", 50.0),
        ("gemma4", ".hidden_activation", "silu"),
        ("gpt2", ".attention.sliding_window", 16),
        ("qwen2", ".rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen2", ".rope.scaling.yarn_ext_factor", 0.0),
        ("qwen3moe", ".expert_gating_func", 4),
        ("qwen3moe", ".expert_group_scale", 0.05),
        ("qwen35", ".ssm.v_head_reordered", False),
    ],
)
def test_a_key_that_changes_the_maths_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises(VkinferError, match=f"doesn't implement.*{re.escape(key)}"):
        survey(write(tmp_path / "model.gguf", name, {key: value}))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "blk.1.invented_tomorrow.weight"),
        ("llama", "blk.0.attn_sub_norm.weight"),
        ("llama", "blk.0.attn_norm.bias"),
        ("llama", "blk.0.attn_k_norm.weight"),
        ("llama", "blk.0.attn_q.weight.lora_a"),
        ("granite", "blk.0.ssm_in.weight"),
        ("granitemoe", "blk.0.ffn_up_shexp.weight"),
        ("llama", "output_norm.bias"),
        ("llama", "token_embd.bias"),
        ("llama", "token_embd_norm.weight"),
        ("llama", "position_embd.weight"),
        ("llama", "hadamard.signs"),
        ("qwen3moe", "blk.0.ffn_latent_down.weight"),
        ("qwen3moe", "blk.0.ffn_up_shexp.weight"),
        ("qwen35", "blk.0.ssm_conv1d.bias"),
        ("gpt2", "position_embd.scale"),
    ],
)
def test_a_tensor_that_changes_the_maths_is_refused_by_name(name, tensor, tmp_path):
    with pytest.raises(VkinferError, match=f"doesn't implement.*{re.escape(tensor)}"):
        survey(write(tmp_path / "model.gguf", name, tensors={tensor: HALVES}))


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("qwen3", ["blk.1.attn_q_norm.weight", "blk.1.attn_k_norm.weight"]),
        ("gemma3", ["blk.1.attn_q_norm.weight", "blk.1.attn_k_norm.weight"]),
        ("qwen35", ["blk.3.attn_q_norm.weight", "blk.3.attn_k_norm.weight"]),
        ("gpt-oss", ["blk.0.attn_sinks.weight"]),
        ("gpt-oss", [".attention.sliding_window"]),
        ("gemma4", ["rope_freqs.weight"]),
        ("gemma4", [".attention.sliding_window"]),
        ("gemma4-moe", ["blk.0.ffn_gate_inp.scale"]),
        ("phi3", ["rope_factors_long.weight"]),
    ],
)
def test_a_file_without_what_its_family_always_has_is_refused(name, missing, tmp_path):
    changes = {"keys" if missing[0].startswith(".") else "tensors": dict.fromkeys(missing)}
    with pytest.raises(VkinferError, match=re.escape(missing[0])):
        survey(write(tmp_path / "model.gguf", name, **changes))


HABITS = {
    "general.description": "Rotated and transformed by hand",
    "quantize.imatrix.file": "imatrix.dat",
    "quantize.kept": ["token_embd.weight"],
    "mradermacher.quantize_version": "2",
    "exporter.transformers_version": "5.0",
    "bert.context_length": 512,
    ".vocab_size": 320,
    ".attention.causal": True,
    ".attention.max_alibi_bias": 0.0,
    ".attention.clamp_kqv": 0.0,
    ".attention.scale": 0.0,
    ".attention.temperature_scale": [0.0] * 6,
    ".attn_logit_softcapping": 0.0,
    ".expert_gating_func": 1,
    ".expert_group_count": 1,
    ".expert_weights_norm": True,
    ".expert_weights_scale": 1.0,
    ".logit_scale": 1.0,
    ".pooling_type": 0,
    ".use_parallel_residual": False,
    ".tensor_data_layout": "Meta AI original pth",
    ".rope.scaling.finetuned": True,
    ".rope.mrope_section": [11, 11, 10],
    ".vision.block_count": 27,
    ".mm.tokens_per_image": 256,
    ".image_token_id": 7,
}
SPARE = dict.fromkeys(
    [
        "spare.weight",
        "v.blk.0.attn_q.weight",
        "mm.input_projection.weight",
        "mtp.fc.weight",
        "cls.output.weight",
        "blk.9.nextn.eh_proj.weight",
        "blk.9.attn_q.weight",
        "blk.0.attn_q.input_scale",
        "blk.0.attn_rot_embd.weight",
    ],
    HALVES,
) | {"blk.0.attn_sub_norm.bias": 0 * HALVES}


@pytest.mark.parametrize("name", sorted(path.stem for path in DATA.glob("*.npz")))
def test_other_exporters_habits_change_nothing(name, tmp_path):
    plain = survey(write(tmp_path / "plain.gguf", name))
    habits = {key: value for key, value in HABITS.items() if (name[:7], key) != ("granite", ".logit_scale")}  # its own
    assert survey(write(tmp_path / "model.gguf", name, habits, SPARE)).buffers == plain.buffers


def test_gemma4_keeps_spare_keys_and_values_on_layers_that_share_a_cache(tmp_path):
    spare = {f"blk.5.attn_{name}.weight": HALVES for name in ("k", "v", "k_norm")}
    assert (
        survey(write(tmp_path / "model.gguf", "gemma4", tensors=spare)).buffers == survey(DATA / "gemma4.gguf").buffers
    )


def test_a_long_list_is_cut_short(tmp_path):
    keys = {f"prism.hadamard.key{index}": list(range(1, 1000)) for index in range(50)}
    with pytest.raises(VkinferError, match="and 46 more") as refusal:
        survey(write(tmp_path / "model.gguf", "llama", keys))
    assert len(str(refusal.value)) < 500


def test_info_says_that_such_a_file_cannot_be_run(tmp_path):
    path = write(tmp_path / "model.gguf", "llama", {"prism.hadamard.version": 1})
    shown = subprocess.run([sys.executable, "-m", "vkinfer", "info", path], capture_output=True, text=True).stdout
    assert re.search(r"can be run +no\. .*prism\.hadamard\.version", shown)
