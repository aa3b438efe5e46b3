"""Making a kernel's loads and stores take part in Vulkan's memory model.

An access through a pointer is private by default: nothing but a barrier between dispatches orders it with another
workgroup's. A kernel that waits for a counter needs them all to be ordered, so they are marked in its SPIR-V.
"""

from array import array

from vkinfer.gpu.instructions import instructions

_MEMORY_MODEL, _VULKAN = 14, 3
_FLAGS_AT = {61: 4, 62: 3}  # in `OpLoad` and `OpStore`
_ALIGNED, _NON_PRIVATE = 0x2, 0x20


def sharing_memory(code: bytes) -> bytes:
    """Declares that model, and marks every access to device memory. Only those accesses state an alignment."""
    words = array("I", code)
    for opcode, start, end in instructions(words):
        if opcode == _MEMORY_MODEL:
            words[start + 2] = _VULKAN
        elif opcode in _FLAGS_AT and (flags := start + _FLAGS_AT[opcode]) < end and words[flags] & _ALIGNED:
            words[flags] |= _NON_PRIVATE
    return words.tobytes()
