"""Random weights in any format, and random activations that survive being quantized."""

from functools import cache

import numpy as np
from gguf import GGMLQuantizationType, quants

from vkinfer.files.gguf import Tensor
from vkinfer.files.tensor_types import BLOCK_SIZES, TYPES, TensorType, dequantize
from vkinfer.measure.check.harness import Array
from vkinfer.ops.formats import FORMATS

_DRAWN_BLOCKS = 4096
_SCALED_TOGETHER = 16  # the fewest values that share a scale, in staged activations or a KV cache


def random_weights(format: str, rows: int, columns: int, seed: int = 0) -> tuple[Tensor, Array]:
    """A tensor with weights of the order of 1, and their values according to `gguf`."""
    rng, kind = np.random.default_rng(seed), TYPES[format]
    if FORMATS[format].quantized:
        data = rng.choice(_blocks(kind), rows * columns // BLOCK_SIZES[kind][0])
    else:
        data = quants.quantize(rng.normal(size=(rows, columns)).astype(np.float32), GGMLQuantizationType(kind))
    data = data.view(np.uint8).reshape(rows, -1)
    return Tensor(format, (rows, columns), kind, data.ravel()), dequantize(data, kind).astype(np.float64)


def subnormal_weights(rows: int, columns: int) -> tuple[Tensor, Array]:
    """The same in Q6_K, of the size that trained weights have. Each block's f16 scale is then subnormal."""
    tensor, _ = random_weights("Q6_K", rows, columns)
    blocks = tensor.data.view(np.float16).reshape(-1, BLOCK_SIZES[tensor.type][1] // 2)
    blocks[:, -1] /= 64
    return tensor, dequantize(tensor.data.reshape(rows, -1), tensor.type).astype(np.float64)


def whole_steps(rng: np.random.Generator, steps: int, shape: tuple[int, ...]) -> Array:
    """Multiples of 1 / `steps`, with a peak of 1 or -1 among those that share a scale.

    Quantizing to that many steps loses nothing of them, so rounding neither hides a fault nor passes for one.
    """
    values = rng.integers(1 - steps, steps, shape) / steps
    signs = rng.choice([-1, 1], (*shape[:-1], 1))  # a KV cache can't hold both peaks
    values[..., ::_SCALED_TOGETHER] = signs
    return values


@cache
def _blocks(kind: TensorType) -> Array:
    """`gguf` can't quantize to most formats. But any bytes are a block, and some happen to have moderate scales."""
    blocks = np.random.default_rng(0).integers(0, 256, (_DRAWN_BLOCKS, BLOCK_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = dequantize(blocks, kind)
        moderate: Array = blocks[(values.std(axis=1) > 0.5) & (np.abs(values).max(axis=1) < 4)]
    return moderate
