"""Gemma 2: a norm before and after each sublayer, softcaps, and a sliding window in every other layer."""

from gguf import GGUFWriter

from vkinfer.files.checkpoint.decoder import add_keys, attention, decoder, head_size_of, layer_norms, size_keys
from vkinfer.files.checkpoint.feed_forward import dense_mlp
from vkinfer.files.checkpoint.module import Module, Weights
from vkinfer.files.checkpoint.reader import Checkpoint
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings

_LAYERS_OF_27B = 46


def describe_gemma2(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    checkpoint.expect("hidden_activation", "gelu_pytorch_tanh")
    checkpoint.expect("attention_bias", False)
    checkpoint.expect("use_bidirectional_attention", None, False)
    kinds = config.get("layer_types") or []
    if any(kind != ("sliding_attention", "full_attention")[index % 2] for index, kind in enumerate(kinds)):
        checkpoint.refuse("layer_types")
    # GGUF has no key for the scale of attention's scores. Readers know the 27B model's by its number of layers.
    is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B
    implied = config["hidden_size"] / config["num_attention_heads"] if is_27b else head_size_of(config)
    if config["query_pre_attn_scalar"] != implied:
        checkpoint.refuse("query_pre_attn_scalar")
    keys = size_keys(config | {"hidden_act": "silu"})  # transformers ignores that key in this family
    for key in "attn_logit_softcapping", "final_logit_softcapping":
        keys[key] = float(config[key] or checkpoint.refuse(key))
    add_keys(writer, keys | {"attention.sliding_window": int(config["sliding_window"])})
    weights = describe_rope(config, rope_settings(config), head_size_of(config), writer)
    return weights | decoder(Module(checkpoint, "model", centred_norms=True), _layer, tied=True)


def _layer(layer: Module, index: int) -> Weights:
    norms = layer.norm("ffn_norm", "pre_feedforward_layernorm")
    norms |= layer.norm("post_ffw_norm", "post_feedforward_layernorm") | layer_norms(layer, "post_attention_norm")
    return norms | attention(layer / "self_attn") | dense_mlp(layer / "mlp")
