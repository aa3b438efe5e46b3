"""Text from the user: arguments, files and standard input. All of it is UTF-8, whatever the locale."""

import io
import sys
from pathlib import Path

from vkinfer.errors import VkinferError


def decode(data: bytes, origin: str) -> str:
    """Without a byte order mark, and with line feeds for any kind of line ending."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise VkinferError(f"{origin} is not UTF-8 text: it has the byte {byte:#04x}. Convert it to UTF-8.") from None


def read_text(path: Path) -> str:
    """As in llama.cpp, the line ending that closes a file is no part of its text."""
    return decode(path.read_bytes(), str(path)).removesuffix("\n")


def read_standard_input() -> str:
    return decode(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")


def argument(text: str, flag: str) -> str:
    """An argument as it was typed. Python escapes the bytes that the locale can't decode."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise VkinferError(f"The text after {flag} is not UTF-8. Convert it to UTF-8.") from None
