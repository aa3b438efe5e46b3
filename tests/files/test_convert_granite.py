"""A tiny Granite goes back from the file that llama.cpp's converter wrote to a checkpoint, and through ours."""

import numpy as np
import pytest

from tests.arch.variants import tensors_of
from tests.engine.models import DATA
from tests.files.samples import write_checkpoint
from vkinfer.files.convert import convert
from vkinfer.files.gguf import read_gguf

GRANITE3 = {"model_type": "granite", "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 384}
GRANITE3 |= {"rope_theta": 1500.0, "rms_norm_eps": 1e-6, "tie_word_embeddings": True, "logits_scaling": 3.02}
GRANITE3 |= {"embedding_multiplier": 2.771, "residual_multiplier": 0.729, "attention_multiplier": 0.34}
GRANITE4 = GRANITE3 | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2, "num_local_experts": 0}
GRANITE4 |= {"intermediate_size": 32, "shared_intermediate_size": 64, "position_embedding_type": "rope"}


def converted(folder, config):
    tensors = tensors_of("granite")
    weights = {"embed_tokens": tensors["token_embd.weight"], "norm": tensors["output_norm.weight"]}
    for layer in range(2):
        ours = {name.split(".")[2]: values for name, values in tensors.items() if name.startswith(f"blk.{layer}.")}
        block = {"input_layernorm": ours["attn_norm"], "post_attention_layernorm": ours["ffn_norm"]}
        block |= {"self_attn.v_proj": ours["attn_v"], "self_attn.o_proj": ours["attn_output"]}
        for name in "qk":  # from neighbours back to the two halves of each head
            block[f"self_attn.{name}_proj"] = ours[f"attn_{name}"].reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(-1, 64)
        if config["model_type"] == "granite":
            block |= {f"mlp.{name}_proj": ours[f"ffn_{name}"] for name in ("gate", "up", "down")}
        else:
            block["shared_mlp.input_linear"] = np.concatenate([ours["ffn_gate"], ours["ffn_up"]])
            block["shared_mlp.output_linear"] = ours["ffn_down"]
        weights |= {f"layers.{layer}.{name}": values for name, values in block.items()}
    write_checkpoint(folder, {f"model.{name}.weight": values for name, values in weights.items()}, **config)
    convert(str(folder), folder / "model.gguf", "f16")
    return read_gguf(folder / "model.gguf")


@pytest.mark.parametrize("config", [GRANITE3, GRANITE4], ids=["3", "4"])
def test_gives_the_file_that_llama_cpp_s_converter_gave(config, tmp_path):
    ours, expected = converted(tmp_path, config), read_gguf(DATA / "granite.gguf")

    def contents(file):
        return {name: (tensor.shape, tensor.type, tensor.data.tobytes()) for name, tensor in file.tensors.items()}

    def settings(file):
        idle = "ssm.", "expert_", "key_length", "value_length", "finetuned"
        kept = ((key, value) for key, value in file.metadata.items() if key.startswith("granite."))
        return {key: set(np.ravel(value).tolist()) for key, value in kept if not any(part in key for part in idle)}

    assert contents(ours) == contents(expected)
    assert settings(ours) == settings(expected)
    assert ours.metadata.flag("granite.rope.scaling.finetuned", True)


@pytest.mark.parametrize("kind", ["nope", None])
def test_a_model_without_rope_says_so(kind, tmp_path):
    ours = converted(tmp_path, GRANITE4 | {"position_embedding_type": kind})
    assert not ours.metadata.flag("granite.rope.scaling.finetuned", True)
