"""What the shell offers for a model."""

import glob
from pathlib import Path


def model_names(incomplete: str) -> list[str]:
    """Short names, and the files that begin the same way. Where no short name fits, the shell offers files itself."""
    from vkinfer.files.catalog import catalog, dropped_models

    names = [name for name in [*catalog(), *dropped_models()] if incomplete and name.startswith(incomplete)]
    return names and [*names, *map(str, Path().glob(f"{glob.escape(incomplete)}*"))]
