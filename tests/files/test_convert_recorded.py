"""Each family's conversion against a record of what llama.cpp's converter wrote, tensor by tensor and key by key."""

import gzip
import json

import gguf
import numpy as np
import pytest

from tests.engine.models import DATA
from tests.files.recorded import summary, write_checkpoint
from tests.files.samples import sentencepiece_model
from vkinfer.engine.survey import Survey
from vkinfer.errors import VkinferError
from vkinfer.files.convert import convert
from vkinfer.files.gguf import read_gguf

RECORDS = json.loads(gzip.decompress((DATA / "conversions.json.gz").read_bytes()))

# Keys that we always write, where llama.cpp's converter may leave them to its reader's defaults.
STATED_DEFAULTS = {"vocab_size", "attention.key_length", "attention.value_length", "attention.layer_norm_rms_epsilon"}
STATED_DEFAULTS |= {"rope.dimension_count", "rope.freq_base", "expert_gating_func", "expert_weights_norm"}
STATED_DEFAULTS |= {"attention.q_lora_rank"}


def converted(name, folder, type="f16", **changes):
    checkpoint = json.loads(json.dumps(RECORDS[name]["checkpoint"]))
    checkpoint["config"].get("text_config", checkpoint["config"]).update(changes)
    write_checkpoint(folder, **checkpoint)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    convert(str(folder), folder / "model.gguf", type, force=True)
    return folder / "model.gguf"


@pytest.mark.parametrize("name", RECORDS)
def test_gives_what_llama_cpp_s_converter_gave(name, tmp_path):
    ours, expected = summary(gguf.GGUFReader(converted(name, tmp_path))), RECORDS[name]
    assert ours["architecture"] == expected["architecture"]
    assert ours["tensors"].keys() == expected["tensors"].keys()
    for tensor, (type, shape, product) in expected["tensors"].items():
        assert ours["tensors"][tensor] == [type, shape, pytest.approx(product, abs=2e-4)], tensor

    keys = dict(expected["keys"])
    if (
        "ssm.conv_kernel" in keys and "rope.scaling.finetuned" in keys
    ):  # it gives Mamba hybrids 2**20, whatever they say
        keys["context_length"] = ["UINT32", expected["checkpoint"]["config"]["max_position_embeddings"]]
    idle = {"nemotron_h": "rope.dimension_count", "granitehybrid-dense": "expert_"}
    idle = tuple(start for family, start in idle.items() if name.startswith(family))
    keys = {key: value for key, value in keys.items() if not key.startswith(idle)}
    assert {key: ours["keys"].get(key) for key in keys} == keys
    assert ours["keys"].keys() - keys.keys() <= STATED_DEFAULTS


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek2", {"rope_interleave": False}),
        ("deepseek2", {"scoring_func": "softmax"}),
        ("deepseek2", {"moe_layer_freq": 2}),
        ("deepseek2", {"attention_bias": True}),
        ("deepseek2-lite", {"topk_method": "group_limited_greedy"}),
        ("deepseek2-lite", {"norm_topk_prob": True}),
        ("deepseek2-glm-head", {"mlp_layer_types": ["sparse", "dense"]}),
        ("gemma2", {"query_pre_attn_scalar": 16}),
        ("gemma2", {"hidden_activation": "gelu"}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"layer_types": ["full_attention"] * 4}),
        ("granitehybrid", {"time_step_limit": [0.001, 100.0]}),
        ("granitehybrid", {"mamba_proj_bias": True}),
        ("granitemoe", {"residual_multiplier": 0}),
        ("lfm2", {"conv_bias": True}),
        ("lfm2moe", {"routed_scaling_factor": 2.0}),
        ("lfm2moe", {"norm_topk_prob": False}),
        ("nemotron_h", {"mlp_hidden_act": "silu"}),
        ("nemotron_h_moe", {"mamba_hidden_act": "relu"}),
        ("qwen3moe", {"norm_topk_prob": False}),
        ("qwen3next", {"mlp_only_layers": [0]}),
        ("qwen3next", {"linear_value_head_dim": 64}),
        ("qwen4exp", {"output_gate_type": "silu"}),
        ("qwen4exp", {"ple_layer_ids": [1, 2]}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1]}),
        ("smollm3", {"use_sliding_window": True}),
    ],
    ids=str,
)
def test_a_setting_that_gguf_cannot_hold_is_refused_by_name(name, change, tmp_path):
    with pytest.raises(VkinferError, match=f"has {next(iter(change))} = "):
        converted(name, tmp_path, **change)


@pytest.mark.parametrize(
    ("name", "rope"),
    [("deepseek2", {"mscale": 0.5}), ("deepseek2", {"mscale_all_dim": 0}), ("mistral3", {"mscale": 0.5})],
    ids=str,
)
def test_so_is_a_gain_of_yarn(name, rope, tmp_path):
    with pytest.raises(VkinferError, match="mscale"):
        converted(name, tmp_path, rope_parameters=RECORDS[name]["checkpoint"]["config"]["rope_parameters"] | rope)


@pytest.mark.parametrize("name", RECORDS)
def test_a_setting_of_the_wrong_kind_is_no_crash(name, tmp_path):
    """Each attempt breaks another of the settings that are numbers or lists."""
    config = RECORDS[name]["checkpoint"]["config"]
    settings = [key for key, value in config.get("text_config", config).items() if type(value) in (int, float, list)]
    random = np.random.default_rng(0)
    for key in random.choice(settings, 4, replace=False):
        value = [None, "x", -1, 0, 10**12, [], {}][random.integers(7)]
        try:
            path = converted(name, tmp_path, **{key: value})
        except VkinferError:
            continue
        assert gguf.GGUFReader(path).tensors, (key, value)


@pytest.mark.parametrize("name", RECORDS)
def test_the_engine_accepts_every_key_and_tensor_of_a_quantized_conversion(name, tmp_path):
    file = read_gguf(converted(name, tmp_path, "q4_k_m"))
    model = Survey(file, "f16")
    assert model.weights() > 0 and (not name.endswith("-head") or Survey(file, "f16", head_of=model).weights() > 0)


def test_a_table_in_pieces_is_quantized_like_a_whole_one(tmp_path):
    def table(type):
        tensors = gguf.GGUFReader(converted("qwen4exp-head", tmp_path, type)).tensors
        return next(np.array(tensor.data) for tensor in tensors if tensor.name == "per_layer_token_embd.weight")

    whole = table("f16").astype(np.float32)
    np.testing.assert_array_equal(table("q8_0"), gguf.quantize(whole, gguf.GGMLQuantizationType.Q8_0))
