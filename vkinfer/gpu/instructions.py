"""Going through a kernel's SPIR-V, which https://registry.khronos.org/SPIR-V/specs/unified1/SPIRV.html specifies."""

from collections.abc import Iterator, Sequence

HEADER_WORDS = 5


def instructions(words: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each instruction's opcode, and the words at which it starts and ends."""
    start = HEADER_WORDS
    while start < len(words):
        end = start + (words[start] >> 16)
        yield words[start] & 0xFFFF, start, end
        start = end
