"""Reads a LoRA adapter as the PEFT library saves it, and restates it in GGUF's names and order of rows."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.reader import Checkpoint, Floats, Json, list_weights
from vkinfer.files.lora import Factors
from vkinfer.files.metadata import Metadata

_PAIR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
_IN_LAYER = re.compile(r"(?:(?:model|language_model|transformer|backbone)\.)*(?:layers|h)\.(\d+)\.(.+)")

_ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
_MLP = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}
_LAYERS = {
    **{f"{module}.{name}": ours for module in ("self_attn", "mixer") for name, ours in _ATTENTION.items()},
    **{f"{module}.{name}": ours for module in ("mlp", "mixer") for name, ours in _MLP.items()},
    **{f"mlp.shared_expert{s}.{name}": f"{ours}_shexp" for s in ("", "s") for name, ours in _MLP.items()},
    **dict.fromkeys(("self_attn.qkv_proj", "attn.c_attn", "linear_attn.in_proj_qkv"), "attn_qkv"),
    **dict.fromkeys(("self_attn.out_proj", "attn.c_proj"), "attn_output"),
    **dict.fromkeys(("mlp.gate_up_proj", "shared_mlp.input_linear"), "ffn_gate_up"),
    **dict.fromkeys(("mlp.c_fc", "feed_forward.w3"), "ffn_up"),
    **dict.fromkeys(("mlp.c_proj", "feed_forward.w2", "shared_mlp.output_linear"), "ffn_down"),
    **dict.fromkeys(("mamba.in_proj", "mixer.in_proj"), "ssm_in"),
    **dict.fromkeys(("mamba.out_proj", "mixer.out_proj", "linear_attn.out_proj"), "ssm_out"),
    "feed_forward.w1": "ffn_gate",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
}
"""GGUF's names for the matrices of a layer, by those in transformers."""

_PAIRED_NEIGHBOURS = re.compile(r"llama|mistral3|smollm3|granite.*|nemotron_h.*")
"""The architectures whose converters reorder queries and keys, so that RoPE turns neighbours."""
_ALTERNATING_HEADS = re.compile(r"qwen35.*|qwen4exp")
"""Those whose converters let the value heads of a delta net take turns among the key heads."""

_OTHER_METHODS = "use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication", "arrow_config"
_CHANGING_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"


def read_peft(folder: Path, model: Metadata) -> Iterator[Factors]:
    """The layers that the adapter changes. One that was never trained, as a vision tower's often is, is left out."""
    files = Checkpoint(str(folder), folder, [path.name for path in folder.iterdir()], folder.joinpath)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if name not in files.files:
            raise VkinferError(f"{folder} has no {name}. Give the folder that PEFT's `save_pretrained` wrote.")
    config, weights = files.json("adapter_config.json"), list_weights(folder / "adapter_model.safetensors")
    _require_plain_lora(folder, config)
    for name in weights:
        if name.endswith("lm_head.base_layer.weight"):  # PEFT saves a copy of this matrix if it is adapted
            continue
        down, up = (weights.get(re.sub(r"lora_[AB]\.weight$", f"lora_{letter}.weight", name)) for letter in "AB")
        if not (pair := _PAIR.fullmatch(name)) or down is None or up is None:
            raise VkinferError(
                f"The adapter {folder} has the tensor {name[:100]!r}, which is not one of a LoRA's pairs. "
                "Merge the adapter into its model, and convert that."
            )
        if name.endswith("lora_A.weight") and (values := up.read()).any():
            try:
                yield _restated(pair[1], down.read(), values * _scale(config, pair[1], up.shape[-1]), model)
            except (ValueError, IndexError):
                raise VkinferError(
                    f"The adapter {folder} changes {pair[1][:100]!r}, which has another shape in this model. "
                    "Use the model that it was trained on."
                ) from None


def _require_plain_lora(folder: Path, config: Json) -> None:
    others = [key for key in _OTHER_METHODS if config.get(key)]
    others += ["peft_type"] * (config.get("peft_type") != "LORA")
    others += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(_CHANGING_THE_BASE)
    if others:
        raise VkinferError(
            f"The adapter {folder} has {others[0]} = {str(config.get(others[0]))[:100]!r}, and vkinfer applies only "
            "plain LoRA. Merge the adapter into its model, and convert that."
        )


def _scale(config: Json, module: str, rank: int) -> float:
    """alpha / rank, or for rank-stabilized LoRA, alpha / sqrt(rank). Some modules may have an alpha of their own."""
    try:
        patterns = config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(alphas, config.get("lora_alpha", 8))) / (rank**0.5 if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, ValueError, re.error):
        raise VkinferError("The adapter's lora_alpha or alpha_pattern is not valid. Mend its configuration.") from None


def _restated(module: str, down: Floats, up: Floats, model: Metadata) -> Factors:
    """A module that GGUF has no matrix for keeps its name, and is refused once the model hasn't asked for it."""
    place, architecture = _IN_LAYER.fullmatch(module), model.string("general.architecture")
    if not place or place[2] not in _LAYERS:
        return Factors("output" if module.rpartition(".")[2] == "lm_head" else module, module, down, up)
    layer = _LAYERS[place[2]]

    def size(key: str) -> int:
        return model.integer(f"{architecture}.{key}", 0)

    layer += "_shexp" if place[2].startswith("shared_mlp.") and size("expert_count") else ""
    if layer in ("attn_q", "attn_k") and _PAIRED_NEIGHBOURS.fullmatch(architecture):
        head = size("attention.key_length") or size("embedding_length") // max(size("attention.head_count"), 1)
        up = up.reshape(-1, 2, head // 2, up.shape[1]).swapaxes(1, 2).reshape(up.shape)
    if place[2].startswith("linear_attn.") and _ALTERNATING_HEADS.fullmatch(architecture):
        key_heads, heads = size("ssm.group_count"), size("ssm.time_step_rank")

        def alternating(rows: Floats) -> Floats:
            return rows.reshape(key_heads, heads // key_heads, -1, rows.shape[1]).swapaxes(0, 1).reshape(rows.shape)

        if layer == "ssm_out":
            down = alternating(down.T).T
        else:
            before = 2 * key_heads * size("ssm.state_size") * (layer == "attn_qkv")  # the queries and the keys
            up = np.concatenate([up[:before], alternating(up[before:])])
    return Factors(f"blk.{place[1]}.{layer}", module, down, up)
