"""Nemotron-H and Nemotron 3: each layer is only one of Mamba-2, attention without RoPE, a feed-forward or experts."""

from gguf import GGUFWriter

from vkinfer.files.checkpoint.decoder import add_keys, kv_heads_of, layer_kinds, llama_attention, size_keys
from vkinfer.files.checkpoint.feed_forward import dense_mlp, experts, grouped_routing_keys, routing_bias
from vkinfer.files.checkpoint.mamba import Mamba, refuse_variants
from vkinfer.files.checkpoint.module import Module, Weights, prefixed
from vkinfer.files.checkpoint.reader import Checkpoint, Json

_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_UNGATED = {"up": "up_proj", "down": "down_proj"}


def architecture(config: Json) -> str:
    kinds = _listed_kinds(config)
    return "nemotron_h_moe" if isinstance(kinds, list) and "moe" in kinds else "nemotron_h"


def describe(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    kinds = layer_kinds(checkpoint, _listed_kinds(config), *_LETTERS.values())
    refuse_variants(checkpoint)
    checkpoint.expect("mlp_hidden_act", "relu2")
    checkpoint.expect("sliding_window", None)
    config.setdefault("head_dim", config.get("attention_head_dim"))
    groups, taps = (
        config.get("mamba_n_groups") or config["n_groups"],
        config.get("mamba_d_conv") or config["conv_kernel"],
    )
    mamba = Mamba(config["mamba_num_heads"], config["mamba_head_dim"], groups, config["ssm_state_size"], taps)

    hidden = {"mlp": config["intermediate_size"], "moe": config.get("moe_intermediate_size")}
    keys = size_keys(config, len(kinds), "layer_norm_epsilon") | mamba.keys()
    keys |= {
        "context_length": config["max_position_embeddings"],
        "feed_forward_length": [hidden.get(kind, 0) for kind in kinds],
        "attention.head_count_kv": [kv_heads_of(config) * (kind == "full_attention") for kind in kinds],
        "attention.layer_norm_epsilon": float(config["layer_norm_epsilon"]),
        "rope.scaling.finetuned": False,
    }
    if "moe" in kinds:
        keys |= grouped_routing_keys(config) | {"moe_latent_size": config.get("moe_latent_size")}
        keys["expert_shared_feed_forward_length"] = config["moe_shared_expert_intermediate_size"]
    add_keys(writer, keys)

    mixers = {
        "linear_attention": mamba.weights,
        "full_attention": llama_attention,
        "mlp": lambda mixer: dense_mlp(mixer, matrices=_UNGATED),
        "moe": _mixture,
    }
    checkpoint.leave_out("mtp.")
    model = Module(checkpoint, "backbone" if "backbone.norm_f.weight" in checkpoint.weights else "model")
    embedding = model.weight("embeddings.weight", config["vocab_size"], model.width)
    weights = {"token_embd.weight": embedding}
    for index, kind in enumerate(kinds):
        layer = model / "layers" / index
        weights |= prefixed(f"blk.{index}.", layer.norm("attn_norm", "norm") | mixers[kind](layer / "mixer"))
    weights |= model.norm("output_norm", "norm_f")
    return weights | checkpoint.output_matrix(embedding, config.get("tie_word_embeddings", False))


def _listed_kinds(config: Json) -> list[str]:
    spelled = [_LETTERS.get(letter, letter) for letter in str(config.get("hybrid_override_pattern"))]
    return config.get("layers_block_type") or config.get("layer_types") or spelled


def _mixture(mixer: Module) -> Weights:
    """The routed experts may work in a narrower, latent space."""
    config = mixer.config
    latent = config.get("moe_latent_size") or 0
    weights = experts(mixer, config["n_routed_experts"], _UNGATED, latent) | routing_bias(mixer)
    if latent:
        weights |= mixer.linear("ffn_latent_down", "fc1_latent_proj", latent, mixer.width)
        weights |= mixer.linear("ffn_latent_up", "fc2_latent_proj", mixer.width, latent)
    shared = config["moe_shared_expert_intermediate_size"]
    return weights | dense_mlp(mixer / "shared_experts", shared, "_shexp", _UNGATED)
