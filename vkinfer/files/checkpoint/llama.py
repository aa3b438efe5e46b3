"""The Llama family (Llama 2 and 3.x, Mistral, SmolLM2) as GGUF's `llama` architecture."""

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.reader import Checkpoint, Floats, Json, Weight


def describe(checkpoint: Checkpoint, writer: GGUFWriter) -> dict[str, Weight]:
    """Gives `writer` the hyperparameters, and returns the weights under their GGUF names."""
    config = checkpoint.config
    if config.get("hidden_act", "silu") != "silu" or config.get("attention_bias") or config.get("mlp_bias"):
        raise VkinferError(f"{checkpoint.name} has biases or an activation other than SiLU, so it is not a Llama.")
    width, ffn_width, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or width // heads

    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_vocab_size(vocabulary)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(ffn_width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    weights = _describe_rope(config, head_size, writer)

    weights["token_embd.weight"] = checkpoint.weight("model.embed_tokens.weight", vocabulary, width)
    block = {
        "attn_norm": ("input_layernorm", [width]),
        "attn_q": ("self_attn.q_proj", [heads * head_size, width]),
        "attn_k": ("self_attn.k_proj", [kv_heads * head_size, width]),
        "attn_v": ("self_attn.v_proj", [kv_heads * head_size, width]),
        "attn_output": ("self_attn.o_proj", [width, heads * head_size]),
        "ffn_norm": ("post_attention_layernorm", [width]),
        "ffn_gate": ("mlp.gate_proj", [ffn_width, width]),
        "ffn_up": ("mlp.up_proj", [ffn_width, width]),
        "ffn_down": ("mlp.down_proj", [width, ffn_width]),
    }
    for layer in range(layers):
        for name, (source, shape) in block.items():
            weight = checkpoint.weight(f"model.layers.{layer}.{source}.weight", *shape)
            rotated = name in ("attn_q", "attn_k")
            weights[f"blk.{layer}.{name}.weight"] = _pair_neighbours(weight, head_size) if rotated else weight
    weights["output_norm.weight"] = checkpoint.weight("model.norm.weight", width)
    if not config.get("tie_word_embeddings"):
        weights["output.weight"] = checkpoint.weight("lm_head.weight", vocabulary, width)
    return weights


def _pair_neighbours(weight: Weight, head_size: int) -> Weight:
    """transformers rotates element i of a head with element i + head_size / 2; GGUF's `llama` rotates neighbours."""
    halves = (-1, 2, head_size // 2, weight.shape[1])  # [head, half, pair, column]
    return Weight(weight.shape, lambda: weight.read().reshape(halves).swapaxes(1, 2).reshape(weight.shape))


def _describe_rope(config: Json, head_size: int, writer: GGUFWriter) -> dict[str, Weight]:
    # transformers 5 gathers under `rope_parameters` what earlier versions spread over two keys.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(base)
    match rope.get("rope_type") or rope.get("type", "default"):
        case "default":
            return {}
        case "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
            return {}
        case "llama3":
            divisors = _llama3_divisors(rope, base, head_size)
            return {"rope_freqs.weight": Weight(divisors.shape, lambda: divisors)}
        case other:
            raise VkinferError(f"RoPE scaling {other!r} cannot be converted, only linear and llama3. Use a GGUF of it.")


def _llama3_divisors(rope: Json, base: float, head_size: int) -> Floats:
    """Llama 3.1 slows the pairs that turn few times over the original context by `factor`, and leaves the fast ones."""
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    speeds = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return np.asarray(1 / speeds, np.float32)
