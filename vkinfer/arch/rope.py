"""The frequencies of rotary position embeddings."""

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch.source import Source, require
from vkinfer.errors import VkinferError


def rope_frequencies(source: Source, head_size: int) -> NDArray[np.float64]:
    """Radians per position, for each pair of a head that turns."""
    dims = source.size("rope.dimension_count", head_size, largest=head_size)
    require(dims % 2 == 0, f"RoPE turns an odd number of dimensions, {dims}")
    frequencies = source.positive("rope.freq_base", 10000.0) ** (-np.arange(0, dims, 2) / dims)
    if "rope_freqs.weight" in source:  # Llama 3.1 slows its long wavelengths
        divisors = source.vector("rope_freqs.weight", dims // 2)
        require(bool((divisors > 0).all()), "rope_freqs holds factors that are not positive")
        frequencies /= divisors

    scaling = source.string("rope.scaling.type", "linear")
    if scaling == "linear":
        factor = source.number("rope.scaling.factor", source.number("rope.scale_linear", 1.0)) or 1.0  # 0 means none
        require(factor > 0, f"the RoPE scaling factor is {factor}")
        frequencies /= factor
    elif scaling != "none":
        raise VkinferError(f"This model uses the RoPE scaling {scaling!r}. vkinfer supports: none, linear, llama3.")
    return frequencies
