"""Finds a prediction head that came with a model as a file of its own: in the model's folder, or in its repository."""

import warnings
from pathlib import Path

from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.choice import head_beside
from vkinfer.files.hub_cache import files_near, keep, snapshot_of
from vkinfer.progress import Progress


def find_head(model: Path, progress: Progress) -> Path | None:
    """One on disk, or else one from the commit that the model came from, if the Hub's list of its files had one."""
    folder, files = files_near(model)
    if name := head_beside(model.name, files):
        return folder / name
    snapshot = snapshot_of(model)
    if not snapshot or not (name := head_beside(model.name, snapshot.files)):
        return None
    from vkinfer.files.download import fetch  # slow to import

    try:
        path = fetch(snapshot, name, progress)
    except VkinferError as error:
        warnings.warn(f"Drafts come from the context, since {name} is missing. {error}", VkinferWarning, stacklevel=1)
        return None
    keep(snapshot, name)
    return path
