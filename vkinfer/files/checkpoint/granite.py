"""Granite 3 and 4: Llama's layers with four multipliers, and maybe experts, a shared expert or Mamba-2 layers."""

from gguf import GGUFWriter

from vkinfer.files.checkpoint.decoder import (
    Layer,
    add_keys,
    decoder,
    head_size_of,
    kv_heads_of,
    layer_kinds,
    layer_norms,
    llama_attention,
    llama_layer,
    size_keys,
)
from vkinfer.files.checkpoint.feed_forward import expert_keys, fused_mlp
from vkinfer.files.checkpoint.mamba import Mamba, refuse_variants
from vkinfer.files.checkpoint.module import Module, Weights
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def granite4_architecture(config: Json) -> str:
    """transformers calls all of Granite 4 `granitemoehybrid`, even a model with neither experts nor Mamba layers."""
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or any(kind not in ("attention", "full_attention") for kind in kinds):
        return "granitehybrid"
    return "granitemoe" if config.get("num_local_experts") else "granite"


def describe_granite3(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    return _describe(checkpoint, writer, {}, llama_layer)


def describe_granite3_moe(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    def layer(layer: Module, index: int) -> Weights:
        return layer_norms(layer) | llama_attention(layer / "self_attn") | _feed_forward(layer)

    return _describe(checkpoint, writer, _feed_forward_keys(checkpoint.config), layer)


def describe_granite4(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    kinds = layer_kinds(checkpoint, config["layer_types"], "full_attention", "linear_attention")
    keys = _feed_forward_keys(config)
    keys["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"  # Granite's switch for RoPE
    if "linear_attention" in kinds:
        refuse_variants(checkpoint)
        keys |= _mamba(config).keys()
        keys["attention.head_count_kv"] = [kv_heads_of(config) * (kind == "full_attention") for kind in kinds]

    def layer(layer: Module, index: int) -> Weights:
        if kinds[index] == "full_attention":
            return layer_norms(layer) | llama_attention(layer / "self_attn") | _feed_forward(layer)
        return layer_norms(layer) | _mamba(config).weights(layer / "mamba") | _feed_forward(layer)

    return _describe(checkpoint, writer, keys, layer)


def _describe(checkpoint: Checkpoint, writer: GGUFWriter, keys: Json, layer: Layer) -> Weights:
    config = checkpoint.config
    for theirs, ours in _MULTIPLIERS.items():
        if not config.get(theirs, 1) > 0:  # in a GGUF, 0 stands for the usual value
            checkpoint.refuse(theirs)
        keys[ours] = float(config.get(theirs, 1))
    add_keys(writer, size_keys(config) | keys)
    weights = describe_rope(config, rope_settings(config), head_size_of(config), writer)
    return weights | decoder(Module(checkpoint, "model"), layer)


def _mamba(config: Json) -> Mamba:
    heads = config["mamba_n_heads"]
    head_size = config["mamba_expand"] * config["hidden_size"] // heads
    return Mamba(heads, head_size, config["mamba_n_groups"], config["mamba_d_state"], config["mamba_d_conv"])


def _feed_forward_keys(config: Json) -> Json:
    """Without experts, the shared expert is an ordinary feed-forward."""
    if count := config["num_local_experts"]:
        shared = config.get("shared_intermediate_size") or None
        return expert_keys(config, count) | {"expert_shared_feed_forward_length": shared}
    return {"feed_forward_length": config["shared_intermediate_size"]}


def _feed_forward(layer: Module) -> Weights:
    def mlp(module: Module, suffix: str, hidden: int, *count: int) -> Weights:
        both = module.weight("input_linear.weight", *count, 2 * hidden, layer.width)
        return fused_mlp(both, module.weight("output_linear.weight", *count, layer.width, hidden), suffix)

    config = layer.config
    weights: Weights = {}
    if count := config["num_local_experts"]:
        weights |= layer.linear("ffn_gate_inp", "block_sparse_moe.router.layer", count, layer.width)
        weights |= mlp(layer / "block_sparse_moe", "_exps", config["intermediate_size"], count)
    if hidden := config.get("shared_intermediate_size"):
        weights |= mlp(layer / "shared_mlp", "_shexp" if count else "", hidden)
    return weights
