"""Telling a driver to keep subnormal floats, which Vulkan otherwise lets it flush to zero.

The f16 scales of quantized weights are often below 2^-14, and a block whose scale is flushed is lost.
"""

import struct
from collections.abc import Sequence

from vkinfer.gpu.instructions import HEADER_WORDS, instructions

_ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 15, 16, 17
_PRESERVE_MODE, _PRESERVE_CAPABILITY = 4459, 4464  # `DenormPreserve`


def preserving_subnormals(code: bytes, widths: Sequence[int]) -> bytes:
    """Adds to a kernel's SPIR-V the execution mode that keeps subnormals, for floats of these numbers of bits."""
    if not widths:
        return code
    words = memoryview(code).cast("I")
    start, end = next((start, end) for opcode, start, end in instructions(words) if opcode == _ENTRY_POINT)
    entry_point = words[start + 2]
    capability = _instruction(_CAPABILITY, _PRESERVE_CAPABILITY)
    modes = b"".join(_instruction(_EXECUTION_MODE, entry_point, _PRESERVE_MODE, width) for width in widths)
    return b"".join([words[:HEADER_WORDS], capability, words[HEADER_WORDS:end], modes, words[end:]])


def _instruction(opcode: int, *operands: int) -> bytes:
    return struct.pack(f"<HH{len(operands)}I", opcode, 1 + len(operands), *operands)
