"""The models in the cache of `huggingface_hub`, which other programs share. Nothing here uses the network.

    models--OWNER--NAME/
        blobs/CHECKSUM            the content of a file
        snapshots/COMMIT/FILE     a link to a blob
        refs/main                 the commit that other programs look in when they are offline
        refs/vkinfer/FILE         the commit that vkinfer takes this model from
        vkinfer-files.json        all the repository's files, by which a name means the same whatever is downloaded

`hf cache prune` deletes the snapshots that no ref names. A model has a ref of its own because `main` moves on whenever
any program downloads any file of a later commit.

The library's `scan_cache_dir` would read every repository on each start, and it leaves out the whole of one that has a
dangling link or ref. So this module looks at the folders itself, in the layout that the library documents.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vkinfer.atomic import atomic_write
from vkinfer.files.choice import list_models

_LISTING = "vkinfer-files.json"


@dataclass(frozen=True)
class Snapshot:
    """The files of a repository at one commit, so that a model is never put together from two."""

    repository: str
    commit: str
    files: list[str]
    from_hub: bool = False  # whether `files` is the Hub's list, or only has those on disk

    @property
    def folder(self) -> Path:
        return repository_folder(self.repository) / "snapshots" / self.commit


def repository_folder(repository: str) -> Path:
    return _cache() / f"models--{repository.replace('/', '--')}"


def cached_repositories() -> list[str]:
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in _cache().glob("models--*--*"))


def cached_spellings(repository: str) -> list[str]:
    """The Hub ignores the case of a name, but the cache has a folder for each spelling that some program has used."""
    return [name for name in cached_repositories() if name.lower() == repository.lower()]


def cached_snapshots(repository: str) -> list[Snapshot]:
    """What any program has downloaded from a repository, the latest first."""
    snapshots = []
    for name in cached_spellings(repository):
        for folder in repository_folder(name).glob("snapshots/*"):
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            snapshots.append(Snapshot(name, folder.name, files))
    return sorted(snapshots, key=lambda snapshot: snapshot.folder.stat().st_mtime, reverse=True)


def cached_models(repository: str) -> dict[str, Snapshot]:
    """The whole GGUF models on disk, and for each the snapshot that its own ref names, or else the latest."""
    models: dict[str, Snapshot] = {}
    found = [(file, snapshot) for snapshot in cached_snapshots(repository) for file in list_models(snapshot.files)]
    for file, snapshot in sorted(found, key=lambda pair: f"vkinfer/{pair[0]}" not in refs_to(pair[1])):
        models.setdefault(file, snapshot)
    return models


def cached_checkpoint(repository: str) -> Snapshot | None:
    """The safetensors checkpoint on disk: that of `main`, or else the latest."""
    snapshots = sorted(cached_snapshots(repository), key=lambda snapshot: "main" not in refs_to(snapshot))
    found = next((found for found in snapshots if any(file.endswith(".safetensors") for file in found.files)), None)
    if found and "main" in refs_to(found) and (listed := listed_files(repository)):
        return Snapshot(found.repository, found.commit, listed, from_hub=True)  # a file that is not on disk then fails
    return found


def refs_to(snapshot: Snapshot) -> set[str]:
    folder = repository_folder(snapshot.repository) / "refs"
    paths = (path for path in folder.rglob("*") if _read(path) == snapshot.commit)
    return {path.relative_to(folder).as_posix() for path in paths}


def keep(snapshot: Snapshot, model: str) -> None:
    """Gives a model its ref, and the repository a `main` if it has none."""
    folder = repository_folder(snapshot.repository)
    _write(folder / "refs" / "vkinfer" / model, snapshot.commit)
    if not _read(folder / "refs" / "main"):
        _write(folder / "refs" / "main", snapshot.commit)


def set_main(snapshot: Snapshot) -> None:
    if snapshot.folder.is_dir():  # to the library, a ref without its snapshot is damage
        _write(repository_folder(snapshot.repository) / "refs" / "main", snapshot.commit)


def note_files(snapshot: Snapshot) -> None:
    """Keeps the Hub's list of a repository's files, for `listed_files`."""
    _write(repository_folder(snapshot.repository) / _LISTING, json.dumps(snapshot.files))


def listed_files(repository: str) -> list[str] | None:
    """All the repository's files when vkinfer last asked the Hub, if it ever did."""
    for name in cached_spellings(repository):
        with suppress(ValueError):
            return list(json.loads(_read(repository_folder(name) / _LISTING)))
    return None


def _cache() -> Path:
    from huggingface_hub import constants  # a model given as a file has no use for the library

    return Path(constants.HF_HUB_CACHE).expanduser()


def _read(path: Path) -> str:
    try:
        return path.read_text("ascii", "replace")
    except OSError:
        return ""


def _write(path: Path, text: str) -> None:
    if _read(path) != text:
        with suppress(OSError):  # nobody can prune a cache that is read-only
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as partial:
                partial.write_text(text, "ascii")


def snapshot_of(model: Path) -> Snapshot | None:
    """The commit in the Hub's cache that a file is part of, with the files that the Hub last listed."""
    for folder in model.parents:
        if folder.parent.name == "snapshots" and (cached := folder.parent.parent.name).startswith("models--"):
            repository = cached.removeprefix("models--").replace("--", "/")
            if repository_folder(repository) == folder.parent.parent:
                return Snapshot(repository, folder.name, listed_files(repository) or [])
    return None


def files_near(model: Path) -> tuple[Path, list[str]]:
    """The folder in which to look for a model's companions, and its GGUF files. In the cache it is the whole commit."""
    if snapshot := snapshot_of(model):
        folder = snapshot.folder
        return folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
    return model.parent, [path.name for path in model.parent.glob("*.gguf")]
