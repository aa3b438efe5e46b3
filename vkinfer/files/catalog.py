"""Short names for models: the entries of models/catalog.toml, and the GGUF files beside it."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from vkinfer.paths import MODELS


@dataclass(frozen=True)
class Entry:
    repository: str
    billions: float
    """Its number of parameters."""
    bits: float = 4.9
    """About what a parameter takes in its 4-bit file."""

    @property
    def size(self) -> int:
        """An estimate of that file's bytes."""
        return round(self.billions * 1e9 * self.bits / 8)


def catalog_entries() -> dict[str, Entry]:
    listed = tomllib.loads((MODELS / "catalog.toml").read_text("utf-8"))
    return {name: Entry(**entry) for name, entry in listed.items()}


def catalog() -> dict[str, str]:
    """The Hub repository for each short name."""
    return {name: entry.repository for name, entry in catalog_entries().items()}


def dropped_models() -> dict[str, Path]:
    """The GGUF files in models/, by their names without the extension."""
    return {path.stem: path for path in sorted(MODELS.glob("*.gguf"))}
