"""Text from the user: arguments, files and standard input. It is Unicode, whatever the locale."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from vkinfer.errors import VkinferError

MAX_CHARACTERS = 1 << 24  # about four million tokens


def read_text(path: Path) -> str:
    """As in llama.cpp, the line ending that closes a file is no part of its text."""
    with path.open("rb") as file, _decoded(file, str(path)) as text:
        return _limited(text.read(MAX_CHARACTERS + 1), str(path))


def read_standard_input() -> str:
    with _decoded(_standard_input(), "Standard input") as text:
        return _limited(text.read(MAX_CHARACTERS + 1), "Standard input")


def standard_input_lines() -> Iterator[str]:
    """Each line as soon as it arrives, without its ending."""
    with _decoded(_standard_input(), "Standard input") as text:
        while line := text.readline(MAX_CHARACTERS + 1):
            yield _limited(line, "A line of standard input")


def argument(text: str, flag: str) -> str:
    """An argument as it was typed. Python escapes the bytes that the locale can't decode."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise VkinferError(f"The text after {flag} is not UTF-8. Convert it to UTF-8.") from None


def _standard_input() -> io.BufferedReader:
    return cast(io.BufferedReader, sys.stdin.buffer)


@contextmanager
def _decoded(stream: io.BufferedReader, origin: str) -> Iterator[io.TextIOWrapper]:
    """UTF-8, or the UTF-16 of Notepad and PowerShell, without a byte order mark and with any line ending as LF."""
    text = io.TextIOWrapper(stream, encoding=json.detect_encoding(stream.peek(4)))
    try:
        yield text
    except UnicodeError:
        raise VkinferError(f"{origin} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    finally:
        text.detach()


def _limited(text: str, origin: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise VkinferError(f"{origin} is longer than the limit of {MAX_CHARACTERS:,} characters. Give a part of it.")
    return text.removesuffix("\n")
