"""Qwen2, Qwen2.5, Qwen3 and the text side of Qwen3-VL. In GGUF they rotate heads as transformers does."""

from gguf import GGUFWriter

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.decoder import (
    QKV,
    Layer,
    add_keys,
    attention,
    decoder,
    head_norms,
    head_size_of,
    layer_norms,
    size_keys,
    window_keys,
)
from vkinfer.files.checkpoint.feed_forward import dense_mlp, expert_keys, experts, fused_mlp
from vkinfer.files.checkpoint.module import Module, Weights
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings, section_keys


def describe_qwen2(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    def layer(layer: Module, index: int) -> Weights:
        return layer_norms(layer) | attention(layer / "self_attn", QKV) | dense_mlp(layer / "mlp")

    return _describe(checkpoint, writer, rope_settings(checkpoint.config), {}, layer)


def describe_qwen3(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    if expert_count(config) and not config.get("norm_topk_prob"):
        checkpoint.refuse("norm_topk_prob")
    return _describe(checkpoint, writer, rope_settings(config), qwen3_keys(checkpoint), _qwen3_layer)


def describe_qwen3_vl(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    rope = rope_settings(config, base=5e5)
    keys = qwen3_keys(checkpoint) | section_keys(rope, [24, 20, 20])
    keys["n_deepstack_layers"] = len(config.get("vision_config", {}).get("deepstack_visual_indexes", ()))
    return _describe(checkpoint, writer, rope, keys, _qwen3_layer)


def expert_count(config: Json) -> int:
    return int(config.get("num_experts") or config.get("num_local_experts") or 0)


def qwen3_keys(checkpoint: Checkpoint) -> Json:
    """The keys of the experts, which in GGUF are in every layer or in none, and whose weights sum to 1."""
    config = checkpoint.config
    if config.get("attention_bias"):
        raise VkinferError(f"{checkpoint.name} has attention biases, which a GGUF of its family cannot describe.")
    if not expert_count(config):
        return {}
    checkpoint.expect("norm_topk_prob", True)
    checkpoint.expect("decoder_sparse_step", 1)
    checkpoint.expect("mlp_only_layers", None, [])
    return expert_keys(config, expert_count(config))


def _describe(checkpoint: Checkpoint, writer: GGUFWriter, rope: Json, keys: Json, layer: Layer) -> Weights:
    # Most of Qwen's configurations give a window that they don't use. The defaults are those of transformers.
    config = checkpoint.config
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    full_layers = 0 if expert_count(config) else config.get("max_window_layers", 28) or 0
    add_keys(writer, size_keys(config) | keys | window_keys(checkpoint, window, full_layers))
    return describe_rope(config, rope, head_size_of(config), writer) | decoder(Module(checkpoint, "model"), layer)


def _qwen3_layer(layer: Module, index: int) -> Weights:
    weights = layer_norms(layer) | attention(layer / "self_attn") | head_norms(layer / "self_attn")
    mlp, count = layer / "mlp", expert_count(layer.config)
    if not count:
        return weights | dense_mlp(mlp)
    return weights | (_transposed_experts(mlp, count) if _is_transposed(mlp) else experts(mlp, count))


def _is_transposed(mlp: Module) -> bool:
    """Qwen3-VL was published with its experts as [input, output]."""
    both = mlp.checkpoint.weights.get(f"{mlp.path}.experts.gate_up_proj")
    down = mlp.checkpoint.weights.get(f"{mlp.path}.experts.down_proj")
    hidden = mlp.config["moe_intermediate_size"]
    return bool(both and down and (both.shape[1:], down.shape[1:]) == ((mlp.width, 2 * hidden), (hidden, mlp.width)))


def _transposed_experts(mlp: Module, count: int) -> Weights:
    hidden = mlp.config["moe_intermediate_size"]
    both = mlp.weight("experts.gate_up_proj", count, mlp.width, 2 * hidden).transposed()
    down = mlp.weight("experts.down_proj", count, hidden, mlp.width).transposed()
    return mlp.linear("ffn_gate_inp", "gate", count, mlp.width) | fused_mlp(both, down, "_exps")
