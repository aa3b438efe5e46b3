"""DeepSeek-V2 and V3, and the GLM models that took over their experts, prediction head or latent attention."""

from collections.abc import Callable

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
)
from vkinfer.files.checkpoint.feed_forward import SOFTMAX, dense_mlp, experts, grouped_routing_keys, routing_bias
from vkinfer.files.checkpoint.module import Module, Weights, prefixed
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings


def describe_v2(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """Its router takes a softmax and has no bias. GGUF cannot describe how the largest V2 ranks groups of experts."""
    checkpoint.expect("scoring_func", "softmax")
    checkpoint.expect("topk_method", "greedy")
    checkpoint.expect("norm_topk_prob", False)
    routing = grouped_routing_keys(checkpoint.config | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False})
    return _describe_latent(checkpoint, writer, routing | {"expert_gating_func": SOFTMAX})


def describe_v3(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """DeepSeek-V3 and R1, and GLM's Flash models."""
    return _describe_latent(checkpoint, writer, _sigmoid_routing(checkpoint))


def describe_glm4_moe(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """GLM-4.5 and its successors, with ordinary attention that rotates a part of each head."""
    config = checkpoint.config
    rope = rope_settings(config)
    rotated = int(head_size_of(config) * rope.pop("partial_rotary_factor", 0.5))

    def mixer(layer: Module) -> Weights:
        weights = attention(layer / "self_attn", QKV if config.get("attention_bias") else ())
        weights |= head_norms(layer / "self_attn") if config.get("use_qk_norm") else {}
        return layer_norms(layer, "post_attention_norm") | weights

    weights = describe_rope(config, rope, rotated, writer)
    return weights | _describe(checkpoint, writer, _sigmoid_routing(checkpoint), mixer)


def _sigmoid_routing(checkpoint: Checkpoint) -> Json:
    checkpoint.expect("scoring_func", "sigmoid")
    checkpoint.expect("topk_method", "noaux_tc")
    return grouped_routing_keys(checkpoint.config)


def _describe_latent(checkpoint: Checkpoint, writer: GGUFWriter, keys: Json) -> Weights:
    config = checkpoint.config
    checkpoint.expect("attention_bias", False)
    checkpoint.expect("rope_interleave", True)
    rope, rotated = rope_settings(config), config["qk_rope_head_dim"]
    if rope.get("rope_type", "default") != "default":
        # GGUF has one key for the two, which scales whole scores and leaves the rotation alone.
        whole, rotation = rope.pop("mscale_all_dim", 0), rope.pop("mscale", 0)
        if rope["rope_type"] != "yarn" or not whole or rotation != whole:
            raise VkinferError(
                f"{checkpoint.name} stretches RoPE otherwise than by YaRN with mscale equal to mscale_all_dim, "
                "so it cannot be converted."
            )
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * whole
    keys |= {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length": config["kv_lora_rank"] + rotated,
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
        "attention.value_length_mla": config["v_head_dim"],
    }
    weights = describe_rope(config, rope, rotated, writer)
    return weights | _describe(checkpoint, writer, keys, _latent_attention)


def _describe(checkpoint: Checkpoint, writer: GGUFWriter, keys: Json, mixer: Callable[[Module], Weights]) -> Weights:
    config, dense_layers = checkpoint.config, _dense_layers(checkpoint)
    keys = size_keys(config) | keys | {"leading_dense_block_count": dense_layers}

    def layer(layer: Module, index: int) -> Weights:
        mlp = layer / "mlp"
        if index < dense_layers:
            return mixer(layer) | dense_mlp(mlp)
        weights = mixer(layer) | experts(mlp, config["n_routed_experts"])
        if shared := config["n_shared_experts"]:
            weights |= dense_mlp(mlp / "shared_experts", shared * config["moe_intermediate_size"], "_shexp")
        return weights if keys["expert_gating_func"] == SOFTMAX else weights | routing_bias(mlp)

    model, last = Module(checkpoint, "model"), config["num_hidden_layers"]
    weights = decoder(model, layer)
    if f"layers.{last}.eh_proj.weight" in model:  # transformers drops the head when it saves a model
        keys |= {"block_count": last + 1, "nextn_predict_layers": 1}
        weights |= prefixed(f"blk.{last}.", _prediction_head(model / "layers" / last, last, layer))
    add_keys(writer, keys)
    return weights


def _dense_layers(checkpoint: Checkpoint) -> int:
    """GGUF's dense layers all come first."""
    config = checkpoint.config
    checkpoint.expect("moe_layer_freq", 1)
    if config["model_type"] != "glm4_moe_lite":
        return int(config["first_k_dense_replace"])
    kinds = config.get("mlp_layer_types") or ["dense"]
    if set(kinds[kinds.count("dense") :]) - {"sparse"}:
        checkpoint.refuse("mlp_layer_types")
    return kinds.count("dense")


def _latent_attention(layer: Module) -> Weights:
    """`kv_b_proj` is cut in two, so that its halves can be applied to the queries and to the result."""
    config, module, width = layer.config, layer / "self_attn", layer.width
    heads, latent, rotated = config["num_attention_heads"], config["kv_lora_rank"], config["qk_rope_head_dim"]
    key_size, value_size = config["qk_nope_head_dim"], config["v_head_dim"]
    weights = layer_norms(layer)
    if rank := config["q_lora_rank"]:
        weights |= module.linear("attn_q_a", "q_a_proj", rank, width)
        weights |= module.norm("attn_q_a_norm", "q_a_layernorm", rank)
        weights |= module.linear("attn_q_b", "q_b_proj", heads * (key_size + rotated), rank)
    else:
        weights |= module.linear("attn_q", "q_proj", heads * (key_size + rotated), width)
    weights |= module.linear("attn_kv_a_mqa", "kv_a_proj_with_mqa", latent + rotated, width)
    weights |= module.norm("attn_kv_a_norm", "kv_a_layernorm", latent)
    both = module.weight("kv_b_proj.weight", heads * (key_size + value_size), latent)
    both = both.reshaped(heads, key_size + value_size, latent)
    weights["attn_k_b.weight"] = both.take(range(key_size), axis=1).transposed()
    weights["attn_v_b.weight"] = both.take(range(key_size, key_size + value_size), axis=1)
    return weights | module.linear("attn_output", "o_proj", width, heads * value_size)


def _prediction_head(head: Module, index: int, layer: Layer) -> Weights:
    """One more layer. It may bring an embedding and an output matrix of its own."""
    weights = head.linear("eh_proj", "eh_proj", head.width, 2 * head.width)
    for norm in "enorm", "hnorm", "shared_head.norm":
        weights |= head.norm(norm.replace(".", "_"), norm)
    for matrix in "embed_tokens", "shared_head.head":
        if f"{matrix}.weight" in head:
            weights |= head.linear(matrix.replace(".", "_"), matrix, head.config["vocab_size"], head.width)
    return layer(head, index) | prefixed("nextn.", weights)
