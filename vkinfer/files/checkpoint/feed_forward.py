"""A checkpoint's feed-forward layers, dense or a mixture of experts."""

from vkinfer.files.checkpoint.module import Module, Weights
from vkinfer.files.checkpoint.reader import Json, Weight, joined

GATED = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
"""GGUF's name for each matrix, and the usual one in a checkpoint."""

SOFTMAX, SIGMOID = 1, 2
"""The values of `expert_gating_func`."""


def dense_mlp(mlp: Module, hidden: int = 0, suffix: str = "", matrices: dict[str, str] = GATED) -> Weights:
    hidden = hidden or mlp.config["intermediate_size"]
    weights: Weights = {}
    for name, source in matrices.items():
        rows, columns = (mlp.width, hidden) if name == "down" else (hidden, mlp.width)
        weights |= mlp.linear(f"ffn_{name}{suffix}", source, rows, columns, bool(mlp.config.get("mlp_bias")))
    return weights


def fused_mlp(both: Weight, down: Weight, suffix: str = "") -> Weights:
    """`both` has the rows of the gate, and then those of `up`, maybe once for each expert."""
    hidden = down.shape[-1]
    return {
        f"ffn_gate{suffix}.weight": both.take(range(hidden), axis=-2),
        f"ffn_up{suffix}.weight": both.take(range(hidden, 2 * hidden), axis=-2),
        f"ffn_down{suffix}.weight": down,
    }


def experts(mlp: Module, count: int, matrices: dict[str, str] = GATED, width: int = 0) -> Weights:
    """The router and the experts, whether each of these has tensors of its own or they share two."""
    hidden, width = mlp.config["moe_intermediate_size"], width or mlp.width
    weights = mlp.linear("ffn_gate_inp", "gate", count, mlp.width)
    if "experts.gate_up_proj" in mlp:
        both = mlp.weight("experts.gate_up_proj", count, 2 * hidden, width)
        return weights | fused_mlp(both, mlp.weight("experts.down_proj", count, width, hidden), "_exps")
    for name, source in matrices.items():
        shape = (width, hidden) if name == "down" else (hidden, width)
        each = [mlp.weight(f"experts.{index}.{source}.weight", *shape).reshaped(1, *shape) for index in range(count)]
        weights[f"ffn_{name}_exps.weight"] = joined(each)
    return weights


def expert_keys(config: Json, count: int) -> Json:
    if not 0 < config["num_experts_per_tok"] <= count:
        raise ValueError(f"num_experts_per_tok is not from 1 to {count}")
    return {
        "expert_count": count,
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }


def grouped_routing_keys(config: Json) -> Json:
    """The router of DeepSeek-V3, which GLM and Nemotron have too."""
    return expert_keys(config, config["n_routed_experts"]) | {
        "expert_shared_count": config["n_shared_experts"] or 0,
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": bool(config["norm_topk_prob"]),
        "expert_weights_scale": float(config["routed_scaling_factor"]),
    }


def routing_bias(mlp: Module) -> Weights:
    """What that router adds to the scores when it chooses the experts."""
    return {"exp_probs_b.bias": mlp.weight("gate.e_score_correction_bias", mlp.config["n_routed_experts"])}
