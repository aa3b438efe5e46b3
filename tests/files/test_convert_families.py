"""Tiny models go back from llama.cpp's converter's files to checkpoints, through ours, and into llama.cpp."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.files.samples import llama_cpp, write_json
from tests.shared import shared_file
from vkinfer.files.convert import convert
from vkinfer.files.gguf import read_gguf

QWEN = {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 0.03}
CONFIGS = {
    "gpt2": {"n_embd": 96, "n_layer": 3, "n_head": 3, "n_positions": 256, "layer_norm_epsilon": 0.03},
    "qwen2": QWEN
    | {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3, "max_position_embeddings": 1024}
    | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
    "qwen3": QWEN
    | {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "max_position_embeddings": 512}
    | {"head_dim": 64, "rope_theta": 1e6, "tie_word_embeddings": True},
}

QWEN_BLOCK = ["input_layernorm", "post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
QWEN_BLOCK += [f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")]
GPT2_BLOCK = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
MODULES = {
    "gpt2": ["transformer.wte", "transformer.wpe", "transformer.ln_f"]
    + [f"transformer.h.{layer}.{name}" for layer in range(3) for name in GPT2_BLOCK],
    "qwen": ["model.embed_tokens", "model.norm", "lm_head"]
    + [f"model.layers.{layer}.{name}" for layer in range(3) for name in QWEN_BLOCK],
}


def reference(family):
    return read_gguf(shared_file(f"architectures/{family}.gguf"))


def converted(family, folder, type="f16", drop_prefix=""):
    """Token 5 is spelled <5>, so that a prompt can name any ids."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 3)
    modules = {names.get_name(module): module for module in MODULES[family if family == "gpt2" else "qwen"]}
    weights = {}
    for name, tensor in reference(family).tensors.items():
        stem, suffix = name.rsplit(".", 1)
        values = gguf.dequantize(tensor.data, tensor.type).reshape(tensor.shape)
        weights[f"{modules[stem].removeprefix(drop_prefix)}.{suffix}"] = (
            values.T if ".c_" in modules[stem] else values
        ).copy()
    save_file(weights, folder / "model.safetensors")
    write_json(folder / "config.json", CONFIGS[family] | {"model_type": family, "vocab_size": 320})
    tokenizer = {
        "model": {"vocab": {}, "merges": ["a b"]},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "added_tokens": [{"id": id, "content": f"<{id}>"} for id in range(320)],
    }
    write_json(folder / "tokenizer.json", tokenizer)
    convert(str(folder), folder / "model.gguf", type)
    return folder / "model.gguf"


@pytest.mark.parametrize(("family", "drop_prefix"), [*((family, "") for family in CONFIGS), ("gpt2", "transformer.")])
def test_gives_the_file_that_llama_cpp_s_converter_gave(family, drop_prefix, tmp_path):
    ours, expected = read_gguf(converted(family, tmp_path, drop_prefix=drop_prefix)), reference(family)
    settings = {key: value for key, value in expected.metadata.items() if key.startswith(family)}
    assert settings.items() <= dict(ours.metadata.items()).items()

    def contents(file):
        return {name: (tensor.shape, tensor.type, tensor.data.tobytes()) for name, tensor in file.tensors.items()}

    assert contents(ours) == contents(expected)


@pytest.mark.parametrize("family", CONFIGS)
def test_llama_cpp_gets_the_logits_of_transformers_from_it(family, tmp_path):
    expected = np.load(shared_file(f"architectures/{family}.npz"))
    prompt, output = "".join(f"<{id}>" for id in expected["tokens"]), tmp_path / "results.gguf"
    llama_cpp(
        "llama-results", "-m", converted(family, tmp_path), "--device", "none", "-t", 1, "-p", prompt, "-o", output
    )
    results = {tensor.name: tensor.data for tensor in gguf.GGUFReader(output).tensors}
    assert results["tokens"].tolist() == expected["tokens"].tolist()
    logits = expected["logits"].astype(np.float32)
    errors = np.linalg.norm(results["logits"].reshape(logits.shape) - logits, axis=1) / np.linalg.norm(logits, axis=1)
    assert errors.max() < 4e-3
