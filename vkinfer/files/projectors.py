"""Finds the projector that came with a model: beside its file, in its repository, or among its layers in Ollama."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from vkinfer.files.choice import list_models, quantization_of
from vkinfer.files.hub_cache import files_near, keep, snapshot_of
from vkinfer.files.ollama import ollama_models
from vkinfer.progress import Progress

SERVED = {
    "idefics3": ("llama",),
    "qwen3vl_merger": ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"),
    "gemma3": ("gemma3",),
    "gemma4v": ("gemma4",),
    "gemma4uv": ("gemma4",),
}
"""The types of projector that can be run, each with the architectures of the models that it serves."""

_PREFERRED = ("F16", "FP16", "BF16", "Q8_0", "F32", "FP32")  # a tower is small, and suffers from few bits


def projector_name(model: Path) -> Path:
    """Where a conversion puts the projector of the model that it writes."""
    return model.with_name(f"mmproj-{model.name}")


def projectors_on_disk(model: Path) -> list[Path]:
    """The files that may be the model's projector, the likeliest first. It needs no network."""
    if model.parent.name == "blobs":
        owners = (each.layers for each in ollama_models() if model in each.layers.get("model", ()))
        return next((layers.get("projector", []) for layers in owners), [])
    folder, files = files_near(model)
    return [folder / file for file in choose_projectors(model.name, files)]


def download_projector(model: Path, architecture: str, progress: Progress) -> Path | None:
    """Gets the projector from the commit that a model came from, if the Hub's list of its files had one.

    Nothing is downloaded for an architecture that none of `SERVED` is for.
    """
    snapshot = snapshot_of(model) if any(architecture in served for served in SERVED.values()) else None
    if not snapshot or not (listed := choose_projectors(model.name, snapshot.files)):
        return None
    from vkinfer.files.download import fetch  # slow to import

    path = fetch(snapshot, listed[0], progress)
    keep(snapshot, listed[0])
    return path


def choose_projectors(model: str, files: Collection[str]) -> list[str]:
    """Among the files of a folder or a repository, those whose names say that they may be this model's projector.

    One that is named after another model counts only where there is no other model.
    """
    projectors = [file for file in files if "mmproj" in _name(file) and _name(file).endswith(".gguf")]
    alone = {_stem(file) for file in list_models(files)} <= {_stem(model)}
    named = [file for file in projectors if _stem(file) == _stem(model)]
    chosen = named or [file for file in projectors if alone or _stem(file) in ("", "model")]

    def rank(file: str) -> tuple[bool, int, str]:
        type = quantization_of(_name(file)).upper()
        return _name(file) != f"mmproj-{model.lower()}", (*_PREFERRED, type).index(type), file

    return sorted(chosen, key=rank)


def _name(file: str) -> str:
    return PurePosixPath(file).name.lower()


def _stem(file: str) -> str:
    """A file's name without `mmproj`, and up to its quantization."""
    name = _name(file).removesuffix(".gguf").replace("mmproj", "")
    type = quantization_of(name)
    stem = name.rpartition(type)[0] if type != name or type.upper() in _PREFERRED else name
    return stem.removesuffix("ud-").strip("-._")
