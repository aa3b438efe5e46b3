"""Tells from its first bytes whether a file is GGUF that vkinfer reads, and otherwise what it is instead."""

from pathlib import Path

from vkinfer.errors import VkinferError
from vkinfer.files.header import truncated

SIGNATURE_BYTES = 256

_VERSIONS = (2, 3)  # one layout: version 3 only added big-endian files
_BEFORE_GGUF = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT", b"algg": "GGLA"}


def require_gguf(path: Path, start: bytes) -> None:
    """Raises unless `start`, the file's first `SIGNATURE_BYTES`, begins little-endian GGUF of version 2 or 3."""
    if not b"GGUF".startswith(start[:4]):
        raise VkinferError(f"{path} {_describe_other(start)}")
    if len(start) < 8:
        raise truncated(path, len(start), "at least 24")
    version = int.from_bytes(start[4:8], "little")
    if version in _VERSIONS:
        return
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise VkinferError(f"{path} is a big-endian GGUF file. Get the model's little-endian file.")
    raise VkinferError(
        f"{path} is GGUF version {version}, and vkinfer reads versions 2 and 3. Get another GGUF file of the model."
    )


def _describe_other(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository."
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!", b"<html", b"<head", b"<?xml")):
        return (
            "is a web page, not a model. Use the page's download link (on Hugging Face it has /resolve/ for /blob/), "
            "or give vkinfer the repository's name."
        )
    if start[:4] in _BEFORE_GGUF:
        return f"is in the {_BEFORE_GGUF[start[:4]]} format, which came before GGUF. Get a GGUF file of the model."
    if start[8:10] == b'{"':
        return "is a safetensors file, not GGUF. Run `vkinfer convert` on the folder that holds it."
    return "is not a GGUF file. Give a GGUF file, a Hub repository or a name from the catalog."
