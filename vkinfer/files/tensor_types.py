"""The types of GGUF's tensors: those that the `gguf` package knows, and Q2_0, which is newer than its releases."""

from enum import IntEnum
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray


class NewerType(IntEnum):
    Q2_0 = 42


TensorType = GGMLQuantizationType | NewerType

TYPES: dict[str, TensorType] = {**GGMLQuantizationType.__members__, **NewerType.__members__}
TYPES_BY_NUMBER = {type.value: type for type in TYPES.values()}

BLOCK_SIZES: dict[int, tuple[int, int]] = {type.value: sizes for type, sizes in GGML_QUANT_SIZES.items()}
"""The weights and the bytes of a block of each type."""
BLOCK_SIZES[NewerType.Q2_0] = 64, 18


def dequantize(data: NDArray[Any], type: TensorType) -> NDArray[np.float32]:
    """The values of each row of bytes."""
    if not isinstance(type, NewerType):
        return np.asarray(quants.dequantize(data, type), np.float32)
    # An f16 scale, then four codes a byte, from its lowest bits. They stand for -1, 0, 1 and 2.
    blocks = data.reshape(-1, 18)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
    values = (codes.reshape(-1, 64).astype(np.float32) - 1) * blocks[:, :2].copy().view(np.float16)
    return np.asarray(values, np.float32).reshape(*data.shape[:-1], -1)
