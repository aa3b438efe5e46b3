"""Whatever happens to the cache, kernels give the same results."""

import errno
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.gpu.affine import SOURCE, affine
from vkinfer.gpu import cache, slang
from vkinfer.gpu.commands import Stage
from vkinfer.gpu.device import Device
from vkinfer.gpu.memory import Arena
from vkinfer.gpu.program import run_once

DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[:-4],
    "a flipped bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "zeroed": lambda content: bytes(len(content)),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VKINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    calls, compile = [], slang._compile
    monkeypatch.setattr(slang, "_compile", lambda *arguments: calls.append(arguments) or compile(*arguments))
    return calls


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ten_through_the_kernel(**variant):
    """On a new device, as in a new process."""
    with closing(Device()) as device, closing(Arena(device, host=True)) as host:
        word = host.allocate(4)
        word.view(np.uint32)[0] = 10
        run_once(device, [Stage("affine", [affine(word, word, 1, **variant)])])
        return int(word.view(np.uint32)[0])


def test_entries_are_found_by_kind_and_key():
    for kind, key, data in (("a", "k", b"old"), ("a", "k", b"new"), ("a", "../k", b""), ("b", "k", b"other")):
        cache.write(kind, key, data)
    found = [cache.read(*entry) for entry in (("a", "k"), ("a", "../k"), ("b", "k"), ("b", "absent"))]
    assert found == [b"new", b"", b"other", None]


def test_a_write_that_fails_midway_keeps_the_old_entry_and_leaves_no_litter(folder, monkeypatch):
    cache.write("kind", "key", b"old")
    before, write_bytes = files_in(folder), Path.write_bytes

    def fill_the_disk(path, content):
        write_bytes(path, content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    cache.write("kind", "key", b"new")
    assert files_in(folder) == before


def test_a_kernel_is_compiled_once_for_each_variant(compilations):
    assert [ten_through_the_kernel(factor=factor) for factor in (3, 5, 3, 5)] == [31, 51, 31, 51]
    assert len(compilations) == 2


def test_an_edited_kernel_is_compiled_again(tmp_path):
    path = tmp_path / SOURCE.name
    path.write_text(SOURCE.read_text())
    assert ten_through_the_kernel(path=path) == 31
    path.write_text(SOURCE.read_text().replace("+ arguments.addend", "- arguments.addend"))
    assert ten_through_the_kernel(path=path) == 29


def test_other_capabilities_get_their_own_code(compilations, monkeypatch):
    for quirks in ("", "amd-windows-f16-shuffle"):
        monkeypatch.setenv("VKINFER_QUIRKS", quirks)
        assert ten_through_the_kernel() == 31
    assert len(compilations) == 2


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_cache_is_repaired(damage, folder, compilations):
    ten_through_the_kernel()
    damaged = {path: DAMAGE[damage](content) for path, content in files_in(folder).items()}
    assert {path.parent.name for path in damaged} == {"spirv", "pipelines"}
    for path, content in damaged.items():
        path.write_bytes(content)
    assert [ten_through_the_kernel() for _ in range(2)] == [31, 31]
    assert len(compilations) == 2
    assert all(path.read_bytes() != content for path, content in damaged.items())


def test_a_read_only_cache_is_still_read(folder, compilations, monkeypatch):
    ten_through_the_kernel()
    before = files_in(folder)

    def refuse(path, content):  # permissions wouldn't stop a test that runs as root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert [ten_through_the_kernel(factor=factor) for factor in (3, 5)] == [31, 51]
    assert len(compilations) == 2
    assert files_in(folder) == before


def test_a_cache_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert ten_through_the_kernel() == 31
