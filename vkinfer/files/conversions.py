"""The GGUF files that vkinfer makes from the Hub's checkpoints and keeps in its cache, as `OWNER--NAME--TYPE.gguf`."""

import atexit
import shutil
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.gguf import GgufFile, read_gguf
from vkinfer.files.hub_cache import Snapshot
from vkinfer.files.projectors import projector_name
from vkinfer.paths import cache_folder
from vkinfer.progress import Progress

DEFAULT_TYPE = "q8_0"
_ENCODERS_TYPE = "f16"  # they are small and only read prompts, so rounding would shift their scores and gain little


def default_type(architecture: str) -> str:
    return _ENCODERS_TYPE if "bert" in architecture else DEFAULT_TYPE


def conversions() -> dict[str, Path]:
    """The checkpoints that have been converted, as `owner/name:TYPE`."""
    paths = {path: path.stem.rpartition("--") for path in sorted(cache_folder().glob("converted/*--*--*.gguf"))}
    models = paths.keys() - map(projector_name, paths)
    return {f"{name.replace('--', '/')}:{type.upper()}": at for at, (name, _, type) in paths.items() if at in models}


def find_conversion(repository: str, type: str) -> GgufFile | None:
    for each in [type] if type else [DEFAULT_TYPE, _ENCODERS_TYPE]:
        with suppress(VkinferError):  # absent or corrupt, it is made again
            file = read_gguf(conversion_path(repository, each))
            if type or each == default_type(file.metadata.string("general.architecture", "")):
                return file
    return None


def make_conversion(snapshot: Snapshot, type: str, progress: Progress, lasting: bool) -> Path:
    """Converts a checkpoint, unless that commit has been converted. A temporary file will do unless it must last."""
    from vkinfer.files.convert import COMMIT_KEY, hub_checkpoint, write_conversion  # its libraries are slow to import

    earlier = find_conversion(snapshot.repository, type)
    if earlier and earlier.metadata.string(COMMIT_KEY, "") == snapshot.commit:
        return earlier.path
    del earlier  # Windows won't replace a file that is mapped
    checkpoint = hub_checkpoint(snapshot, progress)
    type = type or default_type(str(checkpoint.config.get("model_type")))

    def write(path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_conversion(checkpoint, path, type, progress, force=True)
        return path

    path = conversion_path(snapshot.repository, type)
    try:
        return write(path)
    except OSError as error:
        problem = f"{path.parent} cannot be written ({error.strerror or error})"
    if not lasting:
        with suppress(OSError):
            folder = tempfile.mkdtemp(prefix="vkinfer-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            warnings.warn(f"{problem}, so the model is converted on every run. Set VKINFER_CACHE.", VkinferWarning, 1)
            return write(Path(folder, path.name))
    raise VkinferError(f"{problem}. Set VKINFER_CACHE to a folder that can.")


def conversion_path(repository: str, type: str) -> Path:
    """The conversion's file, in whichever case the repository's name was first spelled."""
    name = f"{repository.replace('/', '--')}--{quote(type.lower() or DEFAULT_TYPE, safe='')}.gguf"
    same = (path for path in conversions().values() if path.name.lower() == name.lower())
    return next(same, cache_folder() / "converted" / name)
