"""Opens a GGUF model: its metadata, and its tensors as views of the memory-mapped files."""

import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from io import BufferedReader
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vkinfer.errors import VkinferError
from vkinfer.files.hadamard import Hadamard, read_rotations
from vkinfer.files.header import Header, TensorEntry, damaged, parse_header, truncated
from vkinfer.files.metadata import Metadata
from vkinfer.files.shards import shard_names
from vkinfer.files.signature import SIGNATURE_BYTES, require_gguf
from vkinfer.files.tensor_types import BLOCK_SIZES, TYPES_BY_NUMBER, TensorType, dequantize

__all__ = ["GgufFile", "Metadata", "Tensor", "join_shards", "outline", "read_gguf", "require_language_model"]

_SMALL_TENSOR_BYTES = 32 << 20  # the largest that are decoded are the biases of a layer's experts, with a few MiB


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # NumPy's order: the last is the row length, a whole number of the type's blocks
    type: TensorType
    data: NDArray[np.uint8]  # flat and read-only; exactly as long as the shape and the type say
    rotation: Hadamard | None = None  # of its rows; only `GgufFile.rotated_tensors` says

    def floats(self) -> NDArray[np.float32]:
        """Its values, decoded on the host."""
        if self.rotation:
            raise VkinferError(f"This model can't be run: vkinfer cannot use {self.name!r} with a Hadamard rotation.")
        return dequantize(self.data, self.type).reshape(self.shape)


@dataclass(frozen=True)
class _Mapping:
    path: Path
    content: mmap.mmap
    stamp: tuple[int, ...]  # of the file when it was opened

    @cached_property
    def address(self) -> int:
        return np.frombuffer(self.content, np.uint8).ctypes.data


@dataclass(frozen=True)
class GgufFile:
    """A model, whole even if it is split. Its files stay mapped for as long as it or a tensor's data is alive."""

    path: Path  # of the first shard
    metadata: Metadata
    tensors: dict[str, Tensor]
    size: int  # in bytes, of all shards
    _mappings: tuple[_Mapping, ...] = field(default=(), repr=False)

    def require_unchanged(self) -> None:
        """Raises if a shard was written to since it was opened, because the tensors then show the new bytes."""
        for mapping in self._mappings:
            with suppress(OSError):
                if _stamp(mapping.path.stat()) == mapping.stamp:
                    continue
            raise _changed(mapping.path)

    def require_intact(self) -> None:
        """The same for a model that goes on reading its file. Deleting or replacing a shard leaves its mapping good."""
        for mapping in self._mappings:
            with suppress(OSError):
                inode, *contents, _ = _stamp(mapping.path.stat())
                if inode == mapping.stamp[0] and contents != list(mapping.stamp[1:3]):
                    raise VkinferError(f"{mapping.path} changed while it was in use. Load it again once it is whole.")

    def rotated_tensors(self) -> dict[str, Tensor]:
        """The tensors, each with the rotation that the metadata gives it."""
        rotations = read_rotations(self.metadata, {name: tensor.shape[-1] for name, tensor in self.tensors.items()})
        return self.tensors | {name: replace(self.tensors[name], rotation=each) for name, each in rotations.items()}

    def expect_random_reads(self, data: NDArray[np.uint8]) -> None:
        """Tells the system not to read ahead in a tensor of which only a row here and there is wanted."""
        if (found := self._find(data)) and sys.platform != "win32":
            mapping, offset = found
            before = offset % mmap.PAGESIZE
            mapping.content.madvise(mmap.MADV_RANDOM, offset - before, before + data.size)

    @contextmanager
    def reader(self) -> Iterator[Callable[[NDArray[np.uint8], NDArray[np.uint8]], None]]:
        """Gives a function with which any thread can fill a target with a piece of a tensor's data.

        It reads the file, as touching a mapping that was cut short is fatal. Each thread opens a shard only once.

        At its end it checks that the files didn't change, and drops their pages from this process's resident memory.
        Tensors stay readable.
        """

        @cache
        def opened(path: Path, thread: int) -> BufferedReader:
            return files.enter_context(path.open("rb"))

        def read_into(target: NDArray[np.uint8], data: NDArray[np.uint8]) -> None:
            if not (found := self._find(data)):
                target[:] = data  # it was rearranged in memory
                return
            mapping, offset = found
            with suppress(FileNotFoundError):
                (file := opened(mapping.path, threading.get_ident())).seek(offset)
                if file.readinto(target.data) == data.size:
                    return
            raise _changed(mapping.path)

        with ExitStack() as files:
            yield read_into
        self.require_unchanged()
        if sys.platform != "win32":
            for mapping in self._mappings:
                mapping.content.madvise(mmap.MADV_DONTNEED)

    def _find(self, data: NDArray[np.uint8]) -> tuple[_Mapping, int] | None:
        """The shard that holds some data, and where."""
        address = data.ctypes.data
        for mapping in self._mappings:
            if 0 <= (offset := address - mapping.address) < len(mapping.content):
                return mapping, offset
        return None


def _changed(path: Path) -> VkinferError:
    return VkinferError(f"{path} changed while it was loading. Load it again once it is whole.")


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Opens a GGUF file, or a split model by any of its shards. Only the headers are read."""
    return join_shards(_read_one(Path(path)), _read_shard)


def outline(path: Path, start: bytes, size: int | None = None) -> GgufFile:
    """A file of which only the `start` is at hand, good for describing and planning: its tensors hold filler.

    Left out, its `size` is what the header implies. Raises `NeedsMore` if the header goes on beyond `start`.
    """
    require_gguf(path, start[:SIGNATURE_BYTES])
    header = parse_header(path, start, len(start) if size is None else size)
    tensors, end = _tensors(path, header, size, lambda begin, end: _filler(end - begin))
    return GgufFile(path, header.metadata, tensors, size or end)


def is_embedder(file: GgufFile) -> bool:
    """Whether the file is that of an embedding model or a reranker."""
    metadata = file.metadata
    architecture = metadata.string("general.architecture", "")
    pools = metadata.integer(f"{architecture}.pooling_type", 0) > 0
    is_encoder = "bert" in architecture or "embedding" in architecture
    is_whole = metadata.string("general.type", "model") not in ("adapter", "mmproj")
    return is_whole and (pools or is_encoder or not metadata.flag(f"{architecture}.attention.causal", True))


def require_language_model(file: GgufFile) -> None:
    """Refuses the kinds of GGUF file that cannot generate text, by saying what they are."""
    metadata = file.metadata
    architecture = metadata.string("general.architecture", "")
    kind = metadata.string("general.type", "model")
    if architecture == "clip" or kind == "mmproj":
        problem = "is a vision or audio projector (clip), not a language model. Use the model that it came with."
    elif kind == "adapter":
        problem = "is a LoRA adapter, not a whole model. Run its base model, and give this file with --lora."
    elif is_embedder(file):
        problem = "is an embedding model or a reranker, which cannot generate text. Use `vkinfer embed` or `serve`."
    elif not file.tensors:
        problem = "holds no weights: it is only a vocabulary or metadata. Use the whole model's file."
    else:
        return
    raise VkinferError(f"{file.path} {problem}")


def join_shards(file: GgufFile, read: Callable[[Path], GgufFile]) -> GgufFile:
    """The whole model that a file is, or is a shard of. `read` opens a shard."""
    any_shard, count = file.path, file.metadata.integer("split.count", 1)
    if count <= 1:
        return file
    paths = [any_shard.with_name(name) for name in shard_names(any_shard.name)]
    if len(paths) != count:
        raise VkinferError(
            f"{any_shard} is one of {count:,} shards, and its name doesn't lead to the others. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    shards = [file if path == any_shard else read(path) for path in paths]
    metadata = shards[0].metadata  # the other shards carry only their own numbers
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    in_order = all(shard.metadata.integer("split.no", index) == index for index, shard in enumerate(shards))
    if not in_order or len(tensors) != metadata.integer("split.tensors.count", len(tensors)):
        raise VkinferError(f"The shards of {paths[0]} don't belong together. Download all of them again.")
    mappings = tuple(mapping for shard in shards for mapping in shard._mappings)
    return GgufFile(paths[0], metadata, tensors, sum(shard.size for shard in shards), mappings)


def _read_shard(path: Path) -> GgufFile:
    if not path.exists():
        count = len(shard_names(path.name))
        raise VkinferError(f"The shard {path} is missing. Put all {count} shards of the model in one folder.")
    return _read_one(path)


def _read_one(path: Path) -> GgufFile:
    mapping = _map(path)
    everything = np.frombuffer(mapping.content, np.uint8)
    header = parse_header(path, mapping.content, everything.size)
    tensors, _ = _tensors(path, header, everything.size, lambda begin, end: everything[begin:end])
    return GgufFile(path, header.metadata, tensors, everything.size, (mapping,))


def _tensors(
    path: Path, header: Header, size: int | None, data: Callable[[int, int], NDArray[np.uint8]]
) -> tuple[dict[str, Tensor], int]:
    """The tensors, each with the `data` between two offsets of the file, and where the last one ends."""
    if unknown := sorted({entry.type for entry in header.tensors} - BLOCK_SIZES.keys()):
        raise VkinferError(
            f"{path} has tensors of unknown type (number {', '.join(map(str, unknown[:8]))}). "
            "Use another quantization of the model, such as Q4_K_M or Q8_0."
        )

    spans: dict[str, tuple[TensorEntry, int]] = {}
    end = 0
    for entry in sorted(header.tensors, key=lambda entry: entry.offset):
        if entry.name in spans or entry.offset < end:
            raise damaged(path, f"the tensor {entry.name[:100]!r} repeats or overlaps another")
        end = entry.offset + _byte_size(path, entry)
        spans[entry.name] = entry, end
    if size is not None and end > size:
        raise truncated(path, size, f"{end:,}")
    return {
        name: Tensor(name, entry.shape, TYPES_BY_NUMBER[entry.type], data(entry.offset, stop))
        for name, (entry, stop) in spans.items()
    }, end


def _filler(size: int) -> NDArray[np.uint8]:
    """Bytes that read as about 0.75 in f32 and bf16, and 1.8 in f16, which any norm, bias or factor could be.

    Planning decodes only small tensors, so a large one is a single byte that repeats.
    """
    return _small_filler()[:size] if size <= _SMALL_TENSOR_BYTES else np.broadcast_to(_small_filler()[0], size)


@cache
def _small_filler() -> NDArray[np.uint8]:
    return np.full(_SMALL_TENSOR_BYTES, 0x3F, np.uint8)


def _map(path: Path) -> _Mapping:
    try:
        if path.is_dir():
            raise VkinferError(f"{path} is a folder. Give a GGUF file, or run `vkinfer convert` on a checkpoint.")
        if path.exists() and not path.is_file():
            raise VkinferError(f"{path} is not a regular file, so it cannot be mapped. Save the model to disk first.")
        stamp = _stamp(path.stat())
        with path.open("rb") as file:
            require_gguf(path, file.read(SIGNATURE_BYTES))
            return _Mapping(path.absolute(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), stamp)
    except FileNotFoundError:
        raise VkinferError(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        raise VkinferError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """What a write changes. A program can set the time of modification back, as `cp -p` does, but not `st_ctime`."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _byte_size(path: Path, entry: TensorEntry) -> int:
    type = TYPES_BY_NUMBER[entry.type]
    block_length, block_bytes = BLOCK_SIZES[type]
    if 0 in entry.shape or entry.shape[-1] % block_length:
        raise damaged(path, f"the {type.name} tensor {entry.name[:100]!r} cannot have the shape {entry.shape}")
    return math.prod(entry.shape) // block_length * block_bytes
