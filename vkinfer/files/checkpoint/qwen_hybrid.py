"""Qwen3-Next and Qwen3.5: gated delta nets between layers of gated attention. Qwen4 builds on them."""

from collections.abc import Callable

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from vkinfer.files.checkpoint.decoder import (
    add_keys,
    attention,
    decoder,
    each_layer,
    head_norms,
    head_size_of,
    layer_kinds,
    layer_norms,
    size_keys,
)
from vkinfer.files.checkpoint.feed_forward import dense_mlp, experts
from vkinfer.files.checkpoint.module import Module, Weights, prefixed
from vkinfer.files.checkpoint.qwen import expert_count, qwen3_keys
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings, section_keys


def describe_qwen3_next(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    return _describe(checkpoint, writer, rope_settings(checkpoint.config), {}, _grouped_delta_net)


def describe_qwen35(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    checkpoint.expect("output_gate_type", None, "silu", "swish")
    rope = rope_settings(checkpoint.config)
    return _describe(checkpoint, writer, rope, section_keys(rope, [11, 11, 10]), delta_net)


def _describe(
    checkpoint: Checkpoint, writer: GGUFWriter, rope: Json, keys: Json, delta_net: Callable[[Module], Weights]
) -> Weights:
    config = checkpoint.config
    recurrent = recurrent_layers(checkpoint)
    keys |= hybrid_keys(checkpoint, recurrent)
    weights = describe_rope(config, rope, int(head_size_of(config) * rope.pop("partial_rotary_factor", 0.25)), writer)

    def layer(layer: Module, index: int) -> Weights:
        mixer = delta_net(layer / "linear_attn") if recurrent[index] else gated_attention(layer / "self_attn")
        return layer_norms(layer, "post_attention_norm") | mixer | feed_forward(layer / "mlp")

    weights |= decoder(Module(checkpoint, "model", centred_norms=True), layer)
    head, last = Module(checkpoint, "mtp", centred_norms=True), len(recurrent)
    if "fc.weight" in head:
        recurrent.append(False)
        keys |= hybrid_keys(checkpoint, recurrent)
        extra = head.norm("enorm", "pre_fc_norm_embedding") | head.norm("hnorm", "pre_fc_norm_hidden")
        extra |= head.linear("eh_proj", "fc", head.width, 2 * head.width) | head.norm("shared_head_norm", "norm")
        weights |= prefixed(f"blk.{last}.", layer(head / "layers.0", last) | prefixed("nextn.", extra))
    add_keys(writer, keys)
    return weights


def recurrent_layers(checkpoint: Checkpoint, *attention_kinds: str) -> list[bool]:
    config = checkpoint.config
    if listed := config.get("layer_types"):
        kinds = layer_kinds(checkpoint, listed, "linear_attention", "full_attention", *attention_kinds)
        return [kind == "linear_attention" for kind in kinds]
    return [(index + 1) % config.get("full_attention_interval", 4) > 0 for index in each_layer(config)]


def hybrid_keys(checkpoint: Checkpoint, recurrent: list[bool]) -> Json:
    """`recurrent` may go on past the model's layers, with those of its prediction head."""
    config = checkpoint.config
    checkpoint.expect("linear_value_head_dim", config["linear_key_head_dim"])
    keys = size_keys(config, len(recurrent)) | qwen3_keys(checkpoint)
    return keys | {
        "nextn_predict_layers": len(recurrent) - config["num_hidden_layers"] or None,
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_key_head_dim"],
        "attention.recurrent_layers": list(recurrent),
        "full_attention_interval": config.get("full_attention_interval") or [*recurrent, False].index(False) + 1,
    }


def gated_attention(module: Module) -> Weights:
    return attention(module, gated=True) | head_norms(module)


def feed_forward(mlp: Module) -> Weights:
    """Dense, or experts beside a shared one that has a gate."""
    if not (count := expert_count(mlp.config)):
        return dense_mlp(mlp)
    shared = dense_mlp(mlp / "shared_expert", mlp.config["shared_expert_intermediate_size"], "_shexp")
    return experts(mlp, count) | shared | mlp.linear("ffn_gate_inp_shexp", "shared_expert_gate", 1, mlp.width)


def delta_net(module: Module) -> Weights:
    """In a checkpoint the value heads of a key head are neighbours. In GGUF they take turns: v[i] has k[i % keys]."""
    key_heads, heads, size = _delta_sizes(module.config)
    order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    values = (order[:, None] * size + np.arange(size)).ravel()
    channels = np.concatenate([np.arange(2 * key_heads * size), 2 * key_heads * size + values])
    inputs = {"attn_qkv": ("qkv", channels), "attn_gate": ("z", values)}
    inputs |= {"ssm_beta": ("b", order), "ssm_alpha": ("a", order)}
    weights = {
        f"{name}.weight": module.weight(f"in_proj_{source}.weight", len(rows), module.width).take(rows)
        for name, (source, rows) in inputs.items()
    }
    return weights | _recurrence(module, order, values, channels)


def _grouped_delta_net(module: Module) -> Weights:
    """Qwen3-Next keeps its order of heads. One matrix has, for each key head, the query, key, values and gates."""
    key_heads, heads, size = _delta_sizes(module.config)
    whole = module.weight("in_proj_qkvz.weight", 2 * (key_heads + heads) * size, module.width)
    rows = np.arange(whole.shape[0]).reshape(key_heads, -1)
    *qkv, gates = (part.ravel() for part in np.split(rows, [size, 2 * size, (2 + heads // key_heads) * size], axis=1))
    weights = {"attn_qkv.weight": whole.take(np.concatenate(qkv)), "attn_gate.weight": whole.take(gates)}
    weights |= module.linear("ssm_ba", "in_proj_ba", 2 * heads, module.width)
    return weights | _recurrence(module, *map(np.arange, (heads, heads * size, (2 * key_heads + heads) * size)))


def _delta_sizes(config: Json) -> tuple[int, int, int]:
    sizes = config["linear_num_key_heads"], config["linear_num_value_heads"], config["linear_key_head_dim"]
    if max(sizes) > 1 << 12:
        raise ValueError("the linear attention's heads are too many or too large")
    return sizes


def _recurrence(
    module: Module, heads: NDArray[np.intp], values: NDArray[np.intp], channels: NDArray[np.intp]
) -> Weights:
    """What follows the input's projections, with the heads, their values and all channels in these orders."""
    convolution = module.convolution("ssm_conv1d", "conv1d", len(channels), module.config["linear_conv_kernel_dim"])
    return {
        "ssm_conv1d.weight": convolution["ssm_conv1d.weight"].take(channels),
        "ssm_a": module.weight("A_log", len(heads)).take(heads).map(lambda log: -np.exp(log)),
        "ssm_dt.bias": module.weight("dt_bias", len(heads)).take(heads),
        "ssm_norm.weight": module.weight("norm.weight", len(values) // len(heads)),  # the one that isn't centred
        "ssm_out.weight": module.weight("out_proj.weight", module.width, len(values)).take(values, axis=1),
    }
