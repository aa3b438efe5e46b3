"""From whatever names a model (a path, a catalog name, a Hub repository) to a GGUF file on this machine."""

import atexit
import os
import re
import shutil
import tempfile
import warnings
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from urllib.parse import quote

from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.catalog import catalog, dropped_models
from vkinfer.files.choice import choose_model, list_models
from vkinfer.files.gguf import read_gguf
from vkinfer.files.repository import (
    HubUnreachableError,
    Snapshot,
    cached_snapshots,
    is_repository_name,
    latest_snapshot,
)
from vkinfer.files.shards import shard_names
from vkinfer.paths import cache_folder
from vkinfer.progress import Progress, silent

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONVERSION = "q8_0"

# A repository or one of its files, as a browser or a model's page writes it.
_LINK = re.compile(r"(?:https://)?(?:huggingface|hf)\.co/([^/:?]+/[^/:?]+)(?::|/(?:blob|resolve)/main/|/?)([^?]*).*")


def resolve(model: str | os.PathLike[str] | None, progress: Progress = silent, update: bool = False) -> Path:
    """The model's file, or its first shard, downloaded and converted if need be.

    What is on disk needs no network, unless `update` asks whether the Hub has a newer upload of a downloaded file.
    """
    if model is None:
        return _from_hub(DEFAULT_MODEL, "", progress, update)
    if not isinstance(model, str) or os.path.lexists(model):
        return Path(model)  # `read_gguf` says what is wrong with it, if anything is
    if dropped := dropped_models().get(model.removesuffix(".gguf")):
        return dropped

    link = _LINK.fullmatch(model)
    name, quantization = link.groups() if link else model.partition(":")[::2]
    names = catalog()
    if name.lower() in names:
        return _from_hub(names[name.lower()], quantization, progress, update)
    if is_repository_name(name):
        return _from_hub(name, quantization, progress, update)
    if Path(model).name != model or model.lower().endswith(".gguf"):
        raise VkinferError(f"{model}: no such file. Check the path.")
    close = get_close_matches(model.lower().replace(":", "-"), [*names, *dropped_models()], cutoff=0.4)
    raise VkinferError(
        f"{model}: no such file or catalog name. Give a GGUF file, a Hub repository as owner/name, "
        f"or a name from `vkinfer list --catalog`{f', such as {close[0]}' if close else ''}."
    )


def conversions() -> dict[str, Path]:
    """The checkpoints that have been converted, as `owner/name:TYPE`."""
    paths = {path: path.stem.rpartition("--") for path in sorted(cache_folder().glob("converted/*--*--*.gguf"))}
    return {f"{name.replace('--', '/')}:{type.upper()}": path for path, (name, _, type) in paths.items()}


def _from_hub(repository: str, quantization: str, progress: Progress, update: bool) -> Path:
    if converted := _find_conversion(repository, quantization):
        return converted
    for snapshot in cached_snapshots(repository):
        if cached := choose_model(list_models(snapshot.files), quantization):
            return _updated(snapshot, cached, progress) if update else snapshot.folder / cached

    snapshot = latest_snapshot(repository)
    models = list_models(snapshot.files)
    if chosen := choose_model(models, quantization):
        return _fetch(snapshot, chosen, progress)
    if models:
        raise VkinferError(
            f"{repository} has no {quantization or 'usual'} quantization. "
            f"After a colon, name one from these files: {', '.join(models)}."
        )
    if not any(file.endswith(".safetensors") for file in snapshot.files):
        raise VkinferError(f"{repository} has no GGUF model and no safetensors checkpoint. Use a repository that has.")
    return _convert(repository, quantization, progress)


def _fetch(snapshot: Snapshot, model: str, progress: Progress) -> Path:
    first, *_ = [snapshot.fetch(shard, progress) for shard in shard_names(model)]
    return first


def _updated(cached: Snapshot, model: str, progress: Progress) -> Path:
    """A file that didn't change is not downloaded again, because the cache keeps files by their checksums."""
    try:
        latest = latest_snapshot(cached.repository)
    except HubUnreachableError:
        warnings.warn("The Hub was not reached, so the model on disk may not be the latest.", VkinferWarning, 1)
        latest = cached
    return _fetch(latest if model in list_models(latest.files) else cached, model, progress)


def _conversion_path(repository: str, quantization: str) -> Path:
    type = quote(quantization.lower() or DEFAULT_CONVERSION, safe="")
    return cache_folder() / "converted" / f"{repository.replace('/', '--')}--{type}.gguf"


def _find_conversion(repository: str, quantization: str) -> Path | None:
    with suppress(VkinferError):  # absent or corrupt, it is made again
        return read_gguf(_conversion_path(repository, quantization)).path
    return None


def _convert(repository: str, quantization: str, progress: Progress) -> Path:
    from vkinfer.files.convert import convert  # its libraries are not needed once a model is on disk

    path = _conversion_path(repository, quantization)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        message = f"{path.parent} cannot be written, so the model is converted on every run. Set VKINFER_CACHE."
        warnings.warn(message, VkinferWarning, stacklevel=1)
        path = Path(tempfile.mkdtemp(prefix="vkinfer-"), path.name)
        atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    convert(repository, path, quantization or DEFAULT_CONVERSION, progress)
    return path
