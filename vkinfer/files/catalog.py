"""Short names for models: the entries of models/catalog.toml, and the GGUF files beside it."""

import tomllib
from pathlib import Path

from vkinfer.paths import MODELS


def catalog() -> dict[str, str]:
    """The Hub repository for each short name."""
    return tomllib.loads((MODELS / "catalog.toml").read_text("utf-8"))


def dropped_models() -> dict[str, Path]:
    """The GGUF files in models/, by their names without the extension."""
    return {path.stem: path for path in sorted(MODELS.glob("*.gguf"))}
