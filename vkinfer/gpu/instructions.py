"""Going through a kernel's SPIR-V, which https://registry.khronos.org/SPIR-V/specs/unified1/SPIRV.html specifies."""

from array import array
from collections.abc import Iterator, Sequence

HEADER_WORDS = 5
_ID_BOUND = 3  # a word of the header


def instructions(words: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each instruction's opcode, and the words at which it starts and ends."""
    start = HEADER_WORDS
    while start < len(words):
        end = start + (words[start] >> 16)
        yield words[start] & 0xFFFF, start, end
        start = end


def with_spare_id(code: bytes) -> bytes:
    """The same program in other bytes."""
    words = array("I", code)
    words[_ID_BOUND] += 1
    return words.tobytes()
