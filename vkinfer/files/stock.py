"""The models that are on this machine, under the names that load them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vkinfer.files.catalog import dropped_models
from vkinfer.files.choice import choose_model, list_models, quantization_of
from vkinfer.files.hub import conversions
from vkinfer.files.repository import cached_repositories, cached_snapshots
from vkinfer.files.shards import shard_names


@dataclass(frozen=True)
class Stocked:
    name: str
    path: Path  # of the first shard
    size: int  # in bytes, of all shards


def models_on_disk() -> list[Stocked]:
    """Whole models only: those in models/, conversions, and downloads, by whichever program made them."""
    found: dict[str, Stocked] = {}
    for name, path in [*dropped_models().items(), *conversions().items(), *_downloads()]:
        shards = [path.with_name(shard) for shard in shard_names(path.name)]
        if path == shards[0] and all(shard.is_file() for shard in shards):
            found.setdefault(name, Stocked(name, path, sum(shard.stat().st_size for shard in shards)))
    return sorted(found.values(), key=lambda model: model.name.lower())


def _downloads() -> Iterator[tuple[str, Path]]:
    for repository in cached_repositories():
        for snapshot in cached_snapshots(repository):
            models = list_models(snapshot.files)
            for file in models:
                label = quantization_of(file)
                yield f"{repository}:{label if choose_model(models, label) == file else file}", snapshot.folder / file
