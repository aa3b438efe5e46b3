"""Chooses each tensor's type for a kind of file such as Q4_K_M, which is a mix of types.

The K-quants' mixes are those of llama.cpp's `llama-quantize`, so that a name means the same size everywhere.
They spend extra bits where errors hurt most: on the output matrix, on attention's values, and on the feed-forward's
second matrix.
"""

import re
from collections.abc import Mapping

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

Shapes = Mapping[str, tuple[int, ...]]

MIXES = {
    "f16": Type.F16,
    "bf16": Type.BF16,
    "q8_0": Type.Q8_0,
    "q4_0": Type.Q4_0,
    "q6_k": Type.Q6_K,
    "q5_k_m": Type.Q5_K,
    "q5_k_s": Type.Q5_K,
    "q4_k_m": Type.Q4_K,
    "q4_k_s": Type.Q4_K,
    "q3_k_l": Type.Q3_K,
    "q3_k_m": Type.Q3_K,
    "q3_k_s": Type.Q3_K,
    "q2_k": Type.Q2_K,
}
"""The type of most of the matrices in each mix."""

# For rows that are no multiple of a K-quant's 256 weights: a type with blocks of 32 that is at least as exact.
_FALLBACKS = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}

# Small and sensitive: routers, convolutions, Mamba's vectors (which are stored as matrices) and positions.
_EXACT = re.compile(r"(ffn_gate_inp(_shexp)?|ssm_conv1d|shortconv\.conv|_norm|position_embd)\.weight$|ssm_[ad]$")
_ENCODERS_EXACT = {"token_types.weight", "cls.weight", "cls.output.weight"}
_NEVER_QUANTIZED = re.compile(r"(ple_conv1d|indexer\.[qk]_proj)\.weight$")


def choose_types(shapes: Shapes, mix: str) -> dict[str, Type]:
    """The type of each tensor of a model, for one of `MIXES`."""
    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    layers = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
    values = [name for name in shapes if name.endswith((".attn_v.weight", ".attn_qkv.weight"))]
    group = max((shapes.get(name.replace("_v.", "_q."), (0,))[0] // shapes[name][0] for name in values), default=1)
    usual = MIXES[mix]
    # Beside eight large experts, as in Mixtral, attention is too small a part of the file to save on.
    few_experts = any(shape[0] == 8 for name, shape in shapes.items() if name.endswith(".ffn_gate_inp.weight"))

    def wanted(name: str) -> Type:
        if usual in (Type.F16, Type.BF16):
            return usual
        if name == head:  # an error in this matrix goes straight into the logits
            return Type.Q6_K if usual in _FALLBACKS else Type.Q8_0
        match name.split("."):
            case ["blk", _, "attn_k" | "attn_v" | "attn_qkv", _] if few_experts:
                return Type.Q8_0
            case ["blk", _, "attn_v" | "attn_qkv", _]:
                return _values(mix, values.index(name), len(values), group)
            case ["blk", layer, "ffn_down" | "ffn_down_exps" | "ffn_down_shexp" | "hc_ffn_down", _]:
                return _down(mix, int(layer), layers)
            case ["blk", _, "attn_output", _] if few_experts:
                return Type.Q5_K if mix in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m") else usual
            case ["blk", _, "attn_output", _]:
                return {"q2_k": Type.Q3_K, "q3_k_m": Type.Q4_K, "q3_k_l": Type.Q5_K}.get(mix, usual)
        return usual

    def choose(name: str, shape: tuple[int, ...]) -> Type:
        if len(shape) == 1 or _EXACT.search(name) or name in _ENCODERS_EXACT:
            return Type.F32
        type = Type.F16 if _NEVER_QUANTIZED.search(name) and usual != Type.BF16 else wanted(name)
        while shape[-1] % GGML_QUANT_SIZES[type][0]:  # a row must be a whole number of blocks
            type = _FALLBACKS.get(type, Type.F16)
        return type

    return {name: choose(name, shape) for name, shape in shapes.items()}


def _values(mix: str, layer: int, layers: int, group: int) -> Type:
    """For attention's values. The more query heads share them in a `group`, the less their extra bits cost."""
    type = {
        "q2_k": Type.Q4_K if group >= 4 else Type.Q3_K,
        "q3_k_m": Type.Q5_K if layer < 2 else Type.Q4_K,
        "q3_k_l": Type.Q5_K,
        "q4_k_s": Type.Q5_K if layer < 4 else Type.Q4_K,
        "q4_k_m": Type.Q6_K if _is_favoured(layer, layers) else Type.Q4_K,
        "q5_k_m": Type.Q6_K if _is_favoured(layer, layers) else Type.Q5_K,
    }.get(mix, MIXES[mix])
    is_70b = layers == 80 and group > 1
    return Type.Q5_K if is_70b and type in (Type.Q3_K, Type.Q4_K) else type


def _down(mix: str, layer: int, layers: int) -> Type:
    """For the feed-forward's second matrix."""
    return {
        "q2_k": Type.Q3_K,
        "q3_k_m": Type.Q5_K if layer < layers // 16 else Type.Q4_K,
        "q3_k_l": Type.Q5_K,
        "q4_k_s": Type.Q5_K if layer < layers // 8 else Type.Q4_K,
        "q4_k_m": Type.Q6_K if _is_favoured(layer, layers) else Type.Q4_K,
        "q5_k_m": Type.Q6_K if _is_favoured(layer, layers) else Type.Q5_K,
    }.get(mix, MIXES[mix])


def _is_favoured(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers get more bits, and so does every third one between them."""
    middle = range(layers // 8, 7 * layers // 8)
    return layer not in middle or layer in middle[2::3]
