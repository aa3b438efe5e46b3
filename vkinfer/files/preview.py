"""Reads a model's header alone, so that a model on the Hub can be described before it is downloaded."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, join_shards, outline, read_gguf
from vkinfer.files.header import MAX_HEADER_BYTES, NeedsMore
from vkinfer.files.hub import Absent
from vkinfer.files.hub_cache import Snapshot
from vkinfer.files.ollama import OllamaModel
from vkinfer.progress import Progress, silent


def preview(model: Path | OllamaModel | Absent, progress: Progress = silent) -> GgufFile:
    """The file of a model that `locate` found. If it is absent, its weights are only filler."""
    if not isinstance(model, Absent):
        return read_gguf(model if isinstance(model, Path) else model.file())
    if not model.file:
        return _preview_conversion(model.snapshot, model.type, progress)

    from vkinfer.files.download import fetch_start  # slow to import

    def read(path: Path) -> GgufFile:
        return fetch_start(model.snapshot, path.relative_to(repository).as_posix(), partial(outline, path))

    repository = Path(model.snapshot.repository)
    return join_shards(read(repository / model.file), read)


def _preview_conversion(snapshot: Snapshot, type: str, progress: Progress) -> GgufFile:
    """The header that converting a checkpoint would write. It takes the JSON files and the tensors' shapes."""
    from vkinfer.files.checkpoint.reader import Weight
    from vkinfer.files.conversions import default_type
    from vkinfer.files.convert import hub_checkpoint, write_header_alone
    from vkinfer.files.download import fetch_start

    def list_weights(file: str) -> dict[str, Weight]:
        """They all read as empty, so an output matrix that is said to be the embedding is taken to be so."""
        shapes = fetch_start(snapshot, file, partial(_safetensors_shapes, file))
        return {name: Weight(shape, lambda: np.zeros(0, np.float32)) for name, shape in shapes.items()}

    checkpoint = replace(hub_checkpoint(snapshot, progress), list_unfetched=list_weights)
    type = type or default_type(str(checkpoint.config.get("model_type")))
    with tempfile.TemporaryDirectory(prefix="vkinfer-") as folder:
        write_header_alone(checkpoint, header := Path(folder, "header.gguf"), type)
        return outline(Path(snapshot.repository), header.read_bytes())


def _safetensors_shapes(file: str, start: bytes, size: int) -> dict[str, tuple[int, ...]]:
    """A safetensors file begins with the length of its header as a u64, and then that header, which is JSON."""
    end = 8 + int.from_bytes(start[:8], "little")
    if len(start) < end <= min(size, MAX_HEADER_BYTES):
        raise NeedsMore(end)
    try:
        entries = json.loads(start[8:end])
        return {name: tuple(entry["shape"]) for name, entry in entries.items() if name != "__metadata__"}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise VkinferError(f"{file} on the Hub is truncated or not safetensors. Use another repository.") from None
