"""The kinds of file that latent attention comes in, and its real sizes against NumPy."""

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from tests.arch.variants import survey, tensors_of, worst_error, write
from tests.engine.models import DATA, TOLERANCE, fixture, load
from tests.rig import random_tensor
from vkinfer.errors import VkinferError
from vkinfer.ops.batch import PAGE

PATH, TOKENS, LOGITS = fixture("deepseek2")


@pytest.mark.slow
def test_an_old_file_has_one_matrix_for_keys_and_values(tmp_path):
    tensors, changes = tensors_of("deepseek2"), {}
    for block in (f"blk.{index}.attn" for index in range(3)):
        parts = tensors[f"{block}_k_b.weight"].swapaxes(1, 2), tensors[f"{block}_v_b.weight"]
        changes[f"{block}_kv_b.weight"] = np.concatenate(parts, axis=1).reshape(-1, 64)
        changes[f"{block}_k_b.weight"] = changes[f"{block}_v_b.weight"] = None
    keys = {".attention.key_length_mla": None, ".attention.value_length_mla": None, ".attention.head_count_kv": 4}
    keys |= {".attention.key_length": 48, ".attention.value_length": 32}
    assert worst_error(write(tmp_path / "old.gguf", "deepseek2", keys, changes), TOKENS, LOGITS, [None]) <= TOLERANCE


def test_a_router_with_a_bias_has_a_sigmoid_unless_the_file_says_otherwise(tmp_path):
    unstated = write(tmp_path / "unstated.gguf", "deepseek2", {".expert_gating_func": None})
    assert worst_error(unstated, TOKENS, LOGITS, [None]) <= TOLERANCE


def test_the_cache_has_a_latent_and_its_rotary_part_for_each_token():
    with load(PATH) as model:
        assert model.engine.runner.network.layout.page == PAGE * (4 + 3 * (64 + 16) * 2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({".attention.temperature_scale": 0.1}, "temperature_scale"),
        ({".attention.sliding_window": 16}, "sliding_window"),
        ({".attention.indexer.top_k": 16}, "indexer"),
        ({".attention.head_count_kv": 2}, "head_count_kv"),
        ({".attention.kv_lora_rank": 60}, "multiple of 8"),
        ({".attention.key_length_mla": 16}, "RoPE turns 16"),
        ({".attention.value_length_mla": 64}, "attn_v_b"),
        ({".attention.q_lora_rank": None}, "q_lora_rank"),
        ({".rope.scaling.yarn_log_multiplier": -1.0}, "log multiplier"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(keys, message, tmp_path):
    with pytest.raises(VkinferError, match=message):
        survey(write(tmp_path / "model.gguf", "deepseek2", keys))


WIDTH, LATENT, ROTARY, HEADS = 256, 512, 64, 4


def write_one_layer(path, plain, value, rank, whole):
    """A dense model with the real models' heads, quantized as in Q4_K_M. Returns its weights as `gguf` decodes them."""
    key = plain + ROTARY
    matrices = {"attn_q_a": ("Q4_K", rank, WIDTH), "attn_q_b": ("Q4_K", HEADS * key, rank)}
    matrices = matrices if rank else {"attn_q": ("Q4_K", HEADS * key, WIDTH)}
    if whole:
        matrices["attn_kv_b"] = "Q4_K", HEADS * (plain + value), LATENT
    else:
        matrices |= {"attn_k_b": ("Q5_0", HEADS, LATENT, plain), "attn_v_b": ("Q4_K", HEADS, value, LATENT)}
    matrices |= {"attn_kv_a_mqa": ("Q6_K", LATENT + ROTARY, WIDTH), "attn_output": ("Q4_K", WIDTH, HEADS * value)}
    matrices |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], ("Q4_K", WIDTH, WIDTH))
    norms = {"attn_norm": WIDTH, "attn_kv_a_norm": LATENT, "ffn_norm": WIDTH, "output_norm": WIDTH}
    sizes = {"block_count": 1, "context_length": 384, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    sizes |= {"attention.head_count": HEADS, "attention.kv_lora_rank": LATENT, "attention.q_lora_rank": rank}
    suffix = "" if whole else "_mla"
    sizes |= {f"attention.key_length{suffix}": key, f"attention.value_length{suffix}": value}

    writer, weights, rng = GGUFWriter(path, "deepseek2"), {}, np.random.default_rng(0)
    for name, field in GGUFReader(DATA / "deepseek2.gguf").fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, size in (sizes | {"rope.dimension_count": ROTARY}).items():
        writer.add_uint32(f"deepseek2.{name}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    for name, size in (norms | ({"attn_q_a_norm": rank} if rank else {})).items():
        weights[name] = rng.uniform(0.5, 1.5, size).astype(np.float32)
        writer.add_tensor(f"{'' if name == 'output_norm' else 'blk.0.'}{name}.weight", weights[name])
    for seed, (name, (kind, *shape)) in enumerate((matrices | {"token_embd": ("Q6_K", 320, WIDTH)}).items()):
        tensor, values = random_tensor(kind, np.prod(shape[:-1]), shape[-1], seed)
        weights[name], full = values.reshape(shape), f"{'' if name == 'token_embd' else 'blk.0.'}{name}.weight"
        writer.add_tensor(full, tensor.data.reshape(*shape[:-1], -1), raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def expanded_logits(w, plain, tokens):
    """Equations 9 to 19 of the paper, with every head's keys and values written out."""

    def rms(x, name):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * w[name]

    def rope(x):
        angles = np.arange(len(tokens))[:, None] * 1e4 ** (-np.arange(0, ROTARY, 2) / ROTARY)
        return (x.copy().view(complex) * np.exp(1j * angles)).view(float)

    x = w["token_embd"][tokens]
    h = rms(x, "attn_norm")
    q = h @ w["attn_q"].T if "attn_q" in w else rms(h @ w["attn_q_a"].T, "attn_q_a_norm") @ w["attn_q_b"].T
    q, q_rotary = np.split(q.reshape(len(x), HEADS, -1).swapaxes(0, 1), [plain], -1)
    c, k_rotary = np.split(h @ w["attn_kv_a_mqa"].T, [LATENT], -1)
    kv_b = w["attn_kv_b"] if "attn_kv_b" in w else np.hstack([w["attn_k_b"].swapaxes(1, 2), w["attn_v_b"]])
    k, v = np.split(rms(c, "attn_kv_a_norm") @ kv_b.reshape(HEADS, -1, LATENT).swapaxes(1, 2), [plain], -1)
    scores = (q @ k.swapaxes(1, 2) + rope(q_rotary) @ rope(k_rotary).T) / np.sqrt(plain + ROTARY)
    shares = np.exp(scores) * np.tri(len(x))
    x = x + (shares @ v / shares.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(len(x), -1) @ w["attn_output"].T
    gate, up = (rms(x, "ffn_norm") @ w[name].T for name in ("ffn_gate", "ffn_up"))
    return rms(x + (gate / (1 + np.exp(-gate)) * up) @ w["ffn_down"].T, "output_norm") @ w["token_embd"].T


@pytest.mark.parametrize(
    ("plain", "value", "rank", "whole"),
    [(192, 256, 768, False), (128, 128, 0, True)],
    ids=["GLM-4.7-Flash", "an old DeepSeek-V2-Lite"],
)
@pytest.mark.slow
def test_quantized_weights_at_real_head_sizes(plain, value, rank, whole, tmp_path, monkeypatch):
    monkeypatch.setenv("VKINFER_DISABLE", "int-dot")  # whose rounding of activations would hide small faults
    weights = write_one_layer(tmp_path / "model.gguf", plain, value, rank, whole)
    tokens = TOKENS[:24]
    assert worst_error(tmp_path / "model.gguf", tokens, expanded_logits(weights, plain, tokens)) <= TOLERANCE
