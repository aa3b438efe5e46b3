"""The layout of a kernel's push constants, read from its SPIR-V, so that a dispatch's arguments can be checked."""

from collections.abc import Iterator

from vkinfer.gpu.instructions import instructions

_INT, _FLOAT, _VECTOR, _ARRAY, _STRUCT, _POINTER = 21, 22, 23, 28, 30, 32
_CONSTANT, _FUNCTION, _DECORATE, _MEMBER_DECORATE = 43, 54, 71, 72
_ARRAY_STRIDE, _OFFSET, _VARIABLE, _PUSH_CONSTANT = 6, 35, 59, 9
_SCALARS = {(_INT, 32): "I", (_INT, 64): "Q", (_FLOAT, 32): "f"}


def push_constant_format(code: bytes) -> str | None:
    """The block's members and padding as a format of `struct`, or None if the kernel reads no push constant."""
    module, format, end = _Declarations(code), "", 0
    if module.block is None:
        return None
    for offset, letter in module.members(module.block, 0):
        format += "x" * (offset - end) + letter
        end = offset + (8 if letter == "Q" else 4)
    return format


class _Declarations:
    """The types of a SPIR-V module. They come before its first function, so the code itself is never read."""

    def __init__(self, code: bytes) -> None:
        self.block: int | None = None
        self._types: dict[int, tuple[int, list[int]]] = {}
        self._constants: dict[int, int] = {}
        self._strides: dict[int, int] = {}
        self._offsets: dict[tuple[int, int], int] = {}
        words = memoryview(code).cast("I")
        for opcode, start, end in instructions(words):
            if opcode == _FUNCTION:
                break
            self._declare(opcode, words[start + 1 : end].tolist())

    def _declare(self, opcode: int, operands: list[int]) -> None:
        if opcode in (_INT, _FLOAT, _VECTOR, _ARRAY, _STRUCT, _POINTER):
            self._types[operands[0]] = opcode, operands[1:]
        elif opcode == _CONSTANT:
            self._constants[operands[1]] = operands[2]
        elif opcode == _DECORATE and operands[1] == _ARRAY_STRIDE:
            self._strides[operands[0]] = operands[2]
        elif opcode == _MEMBER_DECORATE and operands[2] == _OFFSET:
            self._offsets[operands[0], operands[1]] = operands[3]
        elif opcode == _VARIABLE and operands[2] == _PUSH_CONSTANT:
            _, (_, self.block) = self._types[operands[0]]

    def members(self, type: int, offset: int) -> Iterator[tuple[int, str]]:
        """The offset and the letter of each scalar and address in a type."""
        opcode, operands = self._types[type]
        if opcode == _STRUCT:
            for index, member in enumerate(operands):
                yield from self.members(member, offset + self._offsets[type, index])
        elif opcode == _ARRAY:
            for index in range(self._constants[operands[1]]):
                yield from self.members(operands[0], offset + index * self._strides[type])
        elif opcode == _VECTOR and operands[1] == 2 and self._types[operands[0]] == (_INT, [32, 0]):
            yield offset, "Q"  # a `uint2` is an address that is kept as two words
        elif opcode == _VECTOR:
            for index in range(operands[1]):
                yield from self.members(operands[0], offset + index * self._types[operands[0]][1][0] // 8)
        else:
            yield offset, "Q" if opcode == _POINTER else _SCALARS[opcode, operands[0]]
