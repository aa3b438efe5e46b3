"""Random weights in any format, with their values according to `gguf`."""

from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from vkinfer.engine.check.stand import Array
from vkinfer.files.gguf import Tensor
from vkinfer.ops.formats import FORMATS

_DRAWN_BLOCKS = 4096


def random_weights(format: str, rows: int, columns: int, seed: int = 0) -> tuple[Tensor, Array]:
    """The weights are of the order of 1."""
    rng, kind = np.random.default_rng(seed), GGMLQuantizationType[format]
    if FORMATS[format].quantized:
        data = rng.choice(_blocks(kind), rows * columns // GGML_QUANT_SIZES[kind][0])
    else:
        data = quants.quantize(rng.normal(size=(rows, columns)).astype(np.float32), kind)
    data = data.view(np.uint8).reshape(rows, -1)
    return Tensor(format, (rows, columns), kind, data.ravel()), quants.dequantize(data, kind).astype(np.float64)


@cache
def _blocks(kind: GGMLQuantizationType) -> Array:
    """`gguf` can't quantize to most formats. But any bytes are a block, and some happen to have moderate scales."""
    blocks = np.random.default_rng(0).integers(0, 256, (_DRAWN_BLOCKS, GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = quants.dequantize(blocks, kind)
        moderate: Array = blocks[(values.std(axis=1) > 0.5) & (np.abs(values).max(axis=1) < 4)]
    return moderate
