"""Tells which columns of a matrix a quantizer should keep most exactly, without running the model.

An error in a weight is multiplied by the input that its column reads. Most matrices read the output of a norm, which
ends by multiplying each input by a learned gain. In GPT-2's last norm a few gains are 14 times the usual one, and their
columns cause most of the error in the logits. So the gains stand in for the importance matrix that other quantizers
measure on a text (https://github.com/ggml-org/llama.cpp/pull/4861).
"""

from collections.abc import Mapping

import numpy as np

from vkinfer.files.checkpoint.reader import Floats, Weight

_GREATEST_GAIN = 30  # as a multiple of the median. Beyond it, the other columns of a group would count for nothing


def column_importance(name: str, weights: Mapping[str, Weight]) -> Floats:
    """How much the squared error in each column of a tensor counts. The usual column has 1.

    No column gets less, because a small gain is often there to tame an input that is large.
    """
    columns = weights[name].shape[-1]
    for norm in _norms_before(name, tied="output.weight" not in weights):
        if norm in weights and weights[norm].shape == (columns,):
            gains = np.abs(weights[norm].read(), dtype=np.float64)
            importance: Floats = (gains / (np.median(gains) or np.inf)).clip(1, _GREATEST_GAIN).astype(np.float32) ** 2
            return importance
    return np.ones(columns, np.float32)


def _norms_before(name: str, tied: bool) -> list[str]:
    """The names that families give to the norm whose output a matrix reads. The first that a model has is the one."""
    match name.split("."):
        case ["output", _]:
            return ["output_norm.weight"]
        case ["token_embd", _] if tied:
            return ["output_norm.weight"]
        case ["blk", layer, "attn_q" | "attn_k" | "attn_v" | "attn_qkv", _]:
            return [f"blk.{layer}.attn_norm.weight"]
        case ["blk", layer, matrix, _] if matrix.startswith(("ffn_gate", "ffn_up")):
            return [f"blk.{layer}.ffn_norm.weight", f"blk.{layer}.post_attention_norm.weight"]
    return []
