"""Where vkinfer's own data and its caches live."""

import os
from pathlib import Path

from platformdirs import user_cache_path

_PACKAGE = Path(__file__).parent

# A wheel carries shaders/ and models/ inside the package; a checkout has them beside it.
_DATA = _PACKAGE if (_PACKAGE / "shaders").is_dir() else _PACKAGE.parent
SHADERS = _DATA / "shaders"
MODELS = _DATA / "models"


def cache_folder() -> Path:
    """The user's cache folder, or `VKINFER_CACHE`. Everything in it can be made again."""
    return Path(os.environ.get("VKINFER_CACHE") or user_cache_path("vkinfer"))
