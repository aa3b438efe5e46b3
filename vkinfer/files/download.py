"""Lets the download of a large file go on where an earlier run stopped.

`huggingface_hub` resumes a dropped connection, but discards what it has when the program ends. So weights are fetched
here, to the place in its cache where it looks before it downloads anything itself.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]


def prefetch(repository: str, commit: str, file: str, bar: Any) -> None:
    """Puts the file among the cache's blobs once it is whole. `bar` is a tqdm class."""
    if isinstance(try_to_load_from_cache(repository, file, revision=commit), str):
        return
    url = hf_hub_url(repository, file, revision=commit)
    metadata = get_hf_file_metadata(url)
    checksum, size = metadata.etag or "", metadata.size or 0
    if not re.fullmatch("[0-9a-f]{64}", checksum) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return  # it can't be checked, or the Hub serves it only through Xet, so the library takes it all

    cache = Path(constants.HF_HUB_CACHE).expanduser()
    folder = repo_folder_name(repo_id=repository, repo_type="model")
    blob, lock = cache / folder / "blobs" / checksum, cache / ".locks" / folder / f"{checksum}.lock"
    partial = blob.with_suffix(".incomplete")
    for path in (blob, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists():
            return
        with partial.open("ab") as content:
            if (done := content.tell()) < size:
                http_get(url, content, resume_size=done, headers=build_hf_headers(), expected_size=size, tqdm_class=bar)
        if done and _checksum(partial) != checksum:
            partial.unlink()  # what the earlier run left was damaged, so the library starts over
        else:
            partial.replace(blob)


def _checksum(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
