"""LFM2, dense or with experts: most layers have a short gated convolution in place of attention."""

import math

from gguf import GGUFWriter

from vkinfer.files.checkpoint.decoder import (
    add_keys,
    attention,
    decoder,
    each_layer,
    head_norms,
    head_size_of,
    kv_heads_of,
    layer_kinds,
    size_keys,
)
from vkinfer.files.checkpoint.feed_forward import SIGMOID, dense_mlp, expert_keys, experts
from vkinfer.files.checkpoint.module import Module, Weights
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings

_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}


def describe_dense(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    hidden = config.get("block_ff_dim") or config["intermediate_size"]
    if config["block_auto_adjust_ff_dim"]:
        hidden = 2 * hidden // 3
        if (factor := config["block_ffn_dim_multiplier"]) is not None:
            hidden = math.ceil(int(factor * hidden) / config["block_multiple_of"]) * config["block_multiple_of"]
    return _describe(checkpoint, writer, {}, hidden, config["num_hidden_layers"])


def describe_moe(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    checkpoint.expect("norm_topk_prob", True)
    checkpoint.expect("use_expert_bias", True)
    checkpoint.expect("routed_scaling_factor", 1)
    keys = expert_keys(config, config["num_experts"])
    keys |= {"expert_gating_func": SIGMOID, "leading_dense_block_count": config["num_dense_layers"]}
    return _describe(checkpoint, writer, keys, config["intermediate_size"], config["num_dense_layers"])


def _describe(checkpoint: Checkpoint, writer: GGUFWriter, keys: Json, hidden: int, dense_layers: int) -> Weights:
    config = checkpoint.config
    checkpoint.expect("conv_bias", False)
    attends = [kind == "full_attention" for kind in _kinds(checkpoint)]
    keys |= {"feed_forward_length": hidden, "shortconv.l_cache": config["conv_L_cache"]}
    keys["attention.head_count_kv"] = [kv_heads_of(config) * each for each in attends]
    add_keys(writer, size_keys(config, epsilon="norm_eps") | keys)
    rope = describe_rope(config, rope_settings(config, base=1e6), head_size_of(config), writer)

    def layer(layer: Module, index: int) -> Weights:
        weights = layer.norm("attn_norm", "operator_norm") | layer.norm("ffn_norm", "ffn_norm")
        if attends[index]:
            weights |= attention(layer / "self_attn", output="out_proj") | head_norms(layer / "self_attn", "layernorm")
        else:
            weights |= _convolution(layer / "conv")
        mlp = layer / "feed_forward"
        if index < dense_layers:
            return weights | dense_mlp(mlp, hidden, matrices=_MATRICES)
        weights["exp_probs_b.bias"] = mlp.weight("expert_bias", config["num_experts"])
        return weights | experts(mlp, config["num_experts"], _MATRICES)

    model = Module(checkpoint, "model")
    last_norm = model.norm("token_embd_norm", "embedding_norm")  # despite its name, it comes after the last layer
    return rope | decoder(model, layer, last_norm, tied=config.get("tie_embedding", True))


def _kinds(checkpoint: Checkpoint) -> list[str]:
    config = checkpoint.config
    layers = each_layer(config)
    listed = config.get("layer_types") or ["attention" if i in config["full_attn_idxs"] else "conv" for i in layers]
    return layer_kinds(checkpoint, listed, "full_attention", "conv")


def _convolution(conv: Module) -> Weights:
    weights = conv.linear("shortconv.in_proj", "in_proj", 3 * conv.width, conv.width)
    weights |= conv.convolution("shortconv.conv", "conv", conv.width, conv.config["conv_L_cache"])
    return weights | conv.linear("shortconv.out_proj", "out_proj", conv.width, conv.width)
