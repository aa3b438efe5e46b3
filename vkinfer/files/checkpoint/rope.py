"""A checkpoint's rotary position embeddings, and their scaling, as GGUF's `rope.*` keys."""

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.reader import Floats, Json, Weight

# A GGUF that had other values for these would run as if it had these.
_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1, "mscale": 1}

_CARRIED_OVER = {"rope_type", "rope_theta", "factor", "low_freq_factor", "high_freq_factor"}
_ORIGINAL = "original_max_position_embeddings"


def describe_rope(config: Json, rope: Json, rotated: int, writer: GGUFWriter) -> dict[str, Weight]:
    """Gives `writer` the rotation and the context length, and returns any weights that the scaling needs.

    `rope` has the settings that the family hasn't dealt with, and `rotated` is how many elements of a head turn.
    """
    base = rope["rope_theta"]
    context, weights = config["max_position_embeddings"], {}
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(base)
    match rope.get("rope_type", "default"):
        case "default":
            pass
        case "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        case "yarn":
            context = _describe_yarn(rope, context, writer)
        case "llama3":
            divisors = _llama3_divisors(rope, base, rotated)
            weights["rope_freqs.weight"] = Weight(divisors.shape, lambda: divisors)
        case other:
            raise VkinferError(
                f"RoPE scaling {other!r} cannot be converted, only linear, yarn and llama3. Use a GGUF of it."
            )
    # YaRN's authors' code read `finetuned` only for dynamic scaling.
    for key in sorted(rope.keys() - _CARRIED_OVER - {_ORIGINAL, "finetuned", "max_position_embeddings"}):
        if rope[key] != _DEFAULTS.get(key):
            raise VkinferError(f"RoPE with {key} = {rope[key]} cannot be converted. Use a GGUF of the model.")
    writer.add_context_length(context)
    return weights


def rope_settings(config: Json, base: float | None = 10000.0) -> Json:
    """transformers 5 gathers under `rope_parameters` what earlier versions spread over several keys.

    A configuration has both where someone turned on scaling as a model's page tells them to, and then that counts.
    `base` is the family's default.
    """
    spread = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    original = {_ORIGINAL: config.get(_ORIGINAL)}
    parts = (
        {"rope_theta": base},
        spread,
        config.get("rope_parameters") or {},
        config.get("rope_scaling") or {},
        original,
    )
    return {
        "rope_type" if key == "type" else key: value
        for part in parts
        for key, value in sorted(part.items(), reverse=True)  # so that `rope_type` overrides its old name, `type`
        if value is not None
    }


def section_keys(rope: Json, default: list[int]) -> Json:
    """Takes out of `rope` how a head is shared between a picture's axes. Text has one position on all of them."""
    rope.pop("mrope_interleaved", None)
    return {"rope.dimension_sections": [*rope.pop("mrope_section", default), 0][:4]}


def _describe_yarn(rope: Json, context: int, writer: GGUFWriter) -> int:
    """Returns the stretched context. A configuration that turns YaRN on may still give the original one."""
    original = rope.get(_ORIGINAL) or context
    writer.add_rope_scaling_type(RopeScalingType.YARN)
    writer.add_rope_scaling_factor(rope["factor"])
    writer.add_rope_scaling_orig_ctx_len(original)
    for key in sorted(rope.keys() & {"beta_fast", "beta_slow"}):
        writer.add_float32(f"{writer.arch}.rope.scaling.yarn_{key}", rope[key])
    return max(context, int(original * rope["factor"]))


def _llama3_divisors(rope: Json, base: float, head_size: int) -> Floats:
    """Llama 3.1 slows the pairs that turn few times over the original context by `factor`, and leaves the fast ones."""
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope[_ORIGINAL] / (2 * np.pi)
    speeds = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return np.asarray(1 / speeds, np.float32)
