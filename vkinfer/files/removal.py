"""Deletes a model that was downloaded from the Hub or converted, and nothing else."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vkinfer.errors import VkinferError
from vkinfer.files.choice import head_beside, list_models
from vkinfer.files.conversions import conversion_path, find_conversion
from vkinfer.files.hub import find_on_disk, parse_name
from vkinfer.files.hub_cache import Snapshot, cached_checkpoint, cached_snapshots, refs_to, repository_folder
from vkinfer.files.names import HubName
from vkinfer.files.ollama import find_in_ollama
from vkinfer.files.projectors import choose_projectors, projector_name
from vkinfer.files.shards import shard_names
from vkinfer.files.stock import models_on_disk


@dataclass(frozen=True)
class Removal:
    """What deleting one model takes. Making it changes nothing."""

    name: str
    entries: list[Path]
    """A conversion's file, or the model's entries in snapshots, which are usually links to blobs."""
    snapshots: list[Snapshot] = field(default_factory=list)
    refs: list[Path] = field(default_factory=list)
    note: str = ""
    """On what stays."""

    def execute(self) -> int:
        """Deletes the entries, and the blobs that nothing else leads to. Returns how many bytes went."""
        from huggingface_hub import DeleteCacheStrategy  # it also clears the store that repositories may share

        folders = {repository_folder(snapshot.repository) for snapshot in self.snapshots}
        stores = {folder.resolve() / "blobs" for folder in folders}
        blobs = {blob for entry in self.entries if (blob := _target(entry)) and blob.parent in stores}
        cache = next((folder.parent for folder in folders), None)
        others = set(cache.glob("*/snapshots/**/*") if cache else ()).difference(self.entries)
        blobs -= set(map(_target, others))

        files = [*blobs, *(entry for entry in self.entries if not entry.is_symlink())]
        sizes = {file: file.stat().st_size for file in files if file.exists()}
        times = {snapshot.folder: snapshot.folder.stat() for snapshot in self.snapshots}
        nothing = frozenset[Path]()
        entries = frozenset([*self.entries, *self.refs])
        DeleteCacheStrategy(0, frozenset(blobs), nothing, nothing, nothing, entries, cache).execute()
        for folder, status in times.items():  # these say which snapshot is the latest
            with suppress(OSError):
                os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
        return sum(size for file, size in sizes.items() if not file.exists())


def plan_removal(model: str) -> Removal:
    """Refuses whatever is not in the Hub's cache or among vkinfer's conversions. It needs no network."""
    try:
        name = parse_name(model)
        if isinstance(name, Path):
            raise VkinferError(
                f"{name} is a path, and rm deletes only what was downloaded or converted. "
                "Give a name from `vkinfer list`, or delete your own file as you would any other."
            )
        return _plan(name)
    except VkinferError:
        if not os.path.lexists(model) and (found := find_in_ollama(model)):
            message = f"{found.name} is Ollama's, and vkinfer never changes its store. Run `ollama rm {found.name}`."
            raise VkinferError(message) from None
        raise


def _plan(name: HubName) -> Removal:
    path, certain = find_on_disk(name)
    found = find_conversion(name.repository, name.quantization)
    converted = found.path if found else conversion_path(name.repository, name.quantization)
    del found  # Windows won't delete a file that is mapped
    if path == converted or (name.quantization and not path and converted.is_file()):  # even a damaged one
        checkpoint = cached_checkpoint(name.repository)
        note = checkpoint and f"Its checkpoint stays, and `hf cache rm model/{checkpoint.repository}` deletes that."
        files = [converted, *filter(Path.is_file, [projector_name(converted)])]
        return Removal(f"{name.repository}:{converted.stem.rpartition('--')[2].upper()}", files, note=note or "")

    snapshots = cached_snapshots(name.repository)
    for snapshot in snapshots:
        if path and path.is_relative_to(snapshot.folder):
            file = path.relative_to(snapshot.folder).as_posix()
            if certain or name.quantization == file:
                return _plan_download(file, snapshot, snapshots)
    prefix = f"{name.repository.lower()}:"
    others = [model.name for model in models_on_disk() if model.name.lower().startswith(prefix)]
    advice = f"Name one of these in full: {', '.join(others)}." if others else "`vkinfer list` shows their names."
    spelled = f"{name.repository}:{name.quantization}".removesuffix(":")
    raise VkinferError(f"No model on disk has the name {spelled}. {advice}")


def _plan_download(file: str, used: Snapshot, snapshots: list[Snapshot]) -> Removal:
    """The file goes from its earlier uploads too, or the name would load those. Other branches and tags keep theirs."""

    def branches(snapshot: Snapshot) -> set[str]:
        return {ref for ref in refs_to(snapshot) if ref != "main" and not ref.startswith("vkinfer/")}

    shards = shard_names(file)
    holders = [snapshot for snapshot in snapshots if not set(shards).isdisjoint(snapshot.files)]
    kept = {branch for snapshot in holders if snapshot != used for branch in branches(snapshot)}
    holders = [snapshot for snapshot in holders if snapshot == used or not branches(snapshot)]

    if list_models(used.files) == [file]:  # the last model takes its companions along, if vkinfer downloaded them
        companions = [*choose_projectors(file, used.files), *filter(None, [head_beside(file, used.files)])]
        shards += [name for name in companions if f"vkinfer/{name}" in refs_to(used)]
    entries = []
    for snapshot in holders:
        for entry in (snapshot.folder / shard for shard in shards if shard in snapshot.files):
            if not entry.parent.resolve().is_relative_to(repository_folder(snapshot.repository).resolve()):
                raise VkinferError(f"{entry} is in a folder outside the Hub's cache, so it is yours to delete.")
            entries.append(entry)
    named = [file, *shards[len(shard_names(file)) :]]
    refs = [repository_folder(each.repository) / "refs" / "vkinfer" / name for each in holders for name in named]
    note = f"The revision {', '.join(sorted(kept))} keeps its copy." if kept else ""
    return Removal(f"{used.repository}:{file}", entries, holders, refs, note)


def _target(link: Path) -> Path | None:
    """What a link itself names. That may be a link again, into a store that repositories share."""
    if not link.is_symlink():
        return None
    target = link.parent / link.readlink()
    return Path(os.path.realpath(target.parent), target.name)
