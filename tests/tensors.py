"""Random tensors in every format, with their values according to `gguf`."""

import numpy as np
from gguf import quants

from vkinfer.files.gguf import Tensor
from vkinfer.files.tensor_types import BLOCK_SIZES, TYPES, dequantize

# The offsets of a block's f16 scales, for the types that `gguf` can't quantize to. Their other bytes can be anything.
SCALE_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
SCALE_OFFSETS |= dict.fromkeys(["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"], (0,))
SCALE_OFFSETS["Q2_0"] = (0,)


def random_tensor(type_name, rows, columns, seed=0, name="weights"):
    """A tensor with weights of about 1 / sqrt(columns), and its values according to `gguf`."""
    rng, kind = np.random.default_rng(seed), TYPES[type_name]
    if type_name in (*SCALE_OFFSETS, "IQ1_M", "NVFP4"):
        block, size = BLOCK_SIZES[kind]
        data = rng.integers(0, 256, (rows * columns // block, size), dtype=np.uint8)
        scales = rng.uniform(0.5, 1.5, (len(data), 4 if type_name == "NVFP4" else 2))
        scales *= rng.choice([-1, 1], scales.shape)
        set_scales(data, type_name, scales)
        set_scales(data, type_name, scales * (columns**-0.5 / dequantize(data, kind).std()))
    else:
        data = quants.quantize(rng.normal(0, columns**-0.5, (rows, columns)).astype(np.float32), kind)
    data = data.view(np.uint8).reshape(rows, -1)
    return Tensor(name, (rows, columns), kind, data.ravel()), dequantize(data, kind).astype(np.float64)


def set_scales(blocks, type_name, scales):
    halves = scales.astype(np.float16)
    if type_name == "NVFP4":
        blocks[:, :4] = quants.NVFP4.fp32_to_ue4m3(np.abs(scales))
    elif type_name == "IQ1_M":  # a nibble at the top of each of the last four halfwords
        nibbles = halves[:, :1].view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for index, offset in enumerate(SCALE_OFFSETS[type_name]):
            blocks[:, offset : offset + 2] = halves[:, index, None].copy().view(np.uint8)
