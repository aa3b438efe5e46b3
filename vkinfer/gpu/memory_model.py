"""Making a kernel's loads and stores take part in Vulkan's memory model.

An access through a pointer is private by default: nothing but a barrier between dispatches orders it with another
workgroup's. A kernel that waits for a counter needs them all to be ordered, so they are marked in its SPIR-V.
"""

from array import array

_HEADER_WORDS = 5
_MEMORY_MODEL, _VULKAN = 14, 3
_FLAGS_AT = {61: 4, 62: 3}  # in `OpLoad` and `OpStore`
_ALIGNED, _NON_PRIVATE = 0x2, 0x20


def sharing_memory(code: bytes) -> bytes:
    """Declares that model, and marks every access to device memory. Only those accesses state an alignment."""
    words, at = array("I", code), _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if opcode == _MEMORY_MODEL:
            words[at + 2] = _VULKAN
        elif (flags := _FLAGS_AT.get(opcode, length)) < length and words[at + flags] & _ALIGNED:
            words[at + flags] |= _NON_PRIVATE
        at += length
    return words.tobytes()
