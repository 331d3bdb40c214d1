"""Inputs as local folders, wherever they are kept."""

import hashlib
import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import BadInput, Failure
from .folder import FolderStore, locked
from .locations import is_remote
from .retry import open_with_retries
from .scratch import human_size, require_space
from .store import Entry, is_contained

log = logging.getLogger(__name__)

FILES_AT_ONCE = 4


def local_copy(location: str | Path, cache_dir: Path, select: Callable[[str], bool] = lambda key: True) -> Path:
    """A folder as it is, or this node's mirror of a bucket's prefix, in which the selected keys are up to date.

    The mirror of a prefix without keys is an empty folder.
    """
    store = open_with_retries(location)
    if not is_remote(location):
        return Path(location).expanduser().absolute()
    home = cache_dir / "mirrors" / hashlib.sha256(store.url().encode()).hexdigest()[:16]
    mirror, notes = FolderStore(home / "files"), FolderStore(home / "versions")

    def note(key: str) -> str:
        return hashlib.sha256(key.encode()).hexdigest()

    def version(entry: Entry) -> bytes:
        return json.dumps(entry).encode()

    def fetch(key: str) -> None:
        try:
            store.download(key, mirror.root / key)
        except FileNotFoundError:
            raise Failure(f"{store.url(key)} vanished while it was being copied. Run this again.") from None
        notes.write(note(key), version(remote[key]))

    with locked(home / "lock"):
        remote, local, noted = store.list(), mirror.list(), notes.list()
        current = {
            key
            for key, entry in remote.items()
            if key in local and local[key].size == entry.size
            if note(key) in noted and notes.read(note(key)) == version(entry)
        }
        missing = [key for key in remote if key not in current and select(key)]
        if stray := next((key for key in missing if not is_contained(key)), None):
            raise BadInput(f"The key {stray!r} under {store.url()} cannot be the name of a file. Rename or remove it.")
        mirror.delete(local.keys() - current)
        mirror.root.mkdir(exist_ok=True)
        if missing:
            size = sum(remote[key].size for key in missing)
            require_space(mirror.root, size, f"a copy of {store.url()}", "--work_dir")
            log.info("Downloading %s (%s)", store.url(), human_size(size))
            with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
                list(threads.map(fetch, missing))
    return mirror.root
