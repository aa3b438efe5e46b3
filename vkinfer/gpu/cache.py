"""Compiled code on disk. A cache that is missing, corrupt or read-only costs only time."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from vkinfer.paths import cache_folder

_CHECKSUM_BYTES = 32


def read(kind: str, key: str) -> bytes | None:
    try:
        content = _path(kind, key).read_bytes()
    except OSError:
        return None
    checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return data if hashlib.sha256(data).digest() == checksum else None  # drivers crash on damaged input


def write(kind: str, key: str, data: bytes) -> None:
    path = _path(kind, key)
    partial = path.with_suffix(f".{os.urandom(4).hex()}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(hashlib.sha256(data).digest() + data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _path(kind: str, key: str) -> Path:
    return cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()[:32]
