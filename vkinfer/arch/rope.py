"""The frequencies of rotary position embeddings, and the ways of stretching them to longer contexts.

RoPE: https://arxiv.org/abs/2104.09864. YaRN: https://arxiv.org/abs/2309.00071.
LongRoPE: https://arxiv.org/abs/2402.13753.
"""

import math

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch.source import Source, require
from vkinfer.errors import VkinferError
from vkinfer.ops.heads import Rope

_LONGROPE_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
_YARN_SETTINGS = "attn_factor", "beta_fast", "beta_slow", "ext_factor", "log_multiplier", "truncate"


def read_rope(
    source: Source, head: int, split_pairs: bool = True, whole_ramp: bool = True, yarn_gain: float | None = None
) -> Rope:
    """Reads the rotation of a head of this size.

    Unless the file says otherwise, `whole_ramp` rounds the ends of YaRN's ramp, and `yarn_gain` replaces YaRN's usual
    factor on the dimensions that turn.
    """
    base = source.positive("rope.freq_base", source.positive("rope.global.freq_base", 10000.0))  # Ollama's name
    frequencies = _frequencies(source, "rope.dimension_count", head, base)
    original = source.size("rope.scaling.original_context_length", source.context.trained, largest=1 << 40)
    # Llama 3.1, Gemma 4 and LongRoPE slow each pair by a factor of its own. LongRoPE has two sets, and a sequence's
    # length chooses between them.
    pairs = len(frequencies)
    if "rope_freqs.weight" in source:
        frequencies /= _factors(source, "rope_freqs.weight", pairs)
    if source.string("rope.scaling.type", "") == "longrope" or any(name in source for name in _LONGROPE_FACTORS):
        frequencies = frequencies / [_factors(source, name, pairs) for name in _LONGROPE_FACTORS]
        source.context.long_rope = original

    gain, scaling = source.positive("rope.scaling.attn_factor", 1.0), source.string("rope.scaling.type", "linear")
    factor = _stretch(source)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        source.expect("rope.scaling.yarn_ext_factor", -1, 1)  # -1 means the default
        whole_ramp = source.flag("rope.scaling.yarn_truncate", whole_ramp)
        slowed = _yarn_ramp(source, pairs, base, original, whole_ramp)
        frequencies *= 1 - slowed + slowed / factor
        gain *= source.positive("rope.scaling.yarn_attn_factor", yarn_gain or yarn_magnitude(source))
    elif scaling == "llama3":
        source.require_tensors("rope_freqs.weight")
        source.skip_keys("rope.scaling.low_freq_factor", "rope.scaling.high_freq_factor")  # the tensor is made of them
    elif scaling not in ("none", "longrope"):
        raise VkinferError(
            f"This model uses the RoPE scaling {scaling!r}. vkinfer supports: none, linear, llama3, yarn, longrope."
        )
    if scaling != "yarn":
        source.skip_keys(*(f"rope.scaling.yarn_{name}" for name in _YARN_SETTINGS))
    return Rope.load(source.loader, frequencies, head, split_pairs, gain)


def yarn_magnitude(source: Source, multiplier: float = 0.1) -> float:
    """YaRN's factor on queries and keys, 1 + multiplier * ln(stretch). It is 1 in a file without YaRN."""
    require(0 <= multiplier < 1e3, f"YaRN's log multiplier is {multiplier}")
    has_yarn = source.string("rope.scaling.type", "") == "yarn"
    return 1 + multiplier * math.log(max(_stretch(source), 1)) if has_yarn else 1


def read_window_rope(source: Source, head: int) -> Rope:
    """Reads the RoPE of Gemma's sliding-window layers. They see no far positions, so theirs is never stretched."""
    base = source.positive("rope.freq_base_swa", source.positive("rope.local.freq_base", 10000.0))  # Ollama's name
    return Rope.load(source.loader, _frequencies(source, "rope.dimension_count_swa", head, base), head, True)


def _stretch(source: Source) -> float:
    factor = source.number("rope.scaling.factor", source.number("rope.scale_linear", 1.0)) or 1.0  # 0 means none
    require(1e-30 < factor < 1e30, f"the RoPE scaling factor is {factor}")
    return factor


def _frequencies(source: Source, key: str, head: int, base: float) -> NDArray[np.float64]:
    """Radians per position, for each pair of a head that turns."""
    dims = source.size(key, head, largest=head)
    require(dims % 2 == 0, f"RoPE turns an odd number of dimensions, {dims}")
    return base ** (-np.arange(0, dims, 2) / dims)


def _factors(source: Source, name: str, pairs: int) -> NDArray[np.float64]:
    factors = source.floats(name, pairs).astype(np.float64)
    require(bool((factors > 1e-30).all()), f"{name} holds factors that are not positive")
    return factors


def _yarn_ramp(source: Source, pairs: int, base: float, original: int, whole: bool) -> NDArray[np.float64]:
    """0 for the pairs that turn many times in the original context, rising to 1 for those that hardly turn once."""
    require(base > 1, f"its RoPE base is {base}")
    turns = source.positive("rope.scaling.yarn_beta_fast", 32.0), source.positive("rope.scaling.yarn_beta_slow", 1.0)
    low, high = (pairs * math.log(original / (2 * math.pi * count), base) for count in turns)
    if whole:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)
