"""Where pictures go: a folder or a bucket, in which nothing is ever replaced."""

import re
from itertools import count
from pathlib import Path

from ...base import storage
from ...base.slugs import slug
from ...base.storage.folder import disk_errors
from ...base.storage.scratch import require_writable


class Destination:
    def __init__(self, location: str) -> None:
        self._store = storage.open_with_retries(location)
        self._folder = None if storage.is_remote(location) else require_writable(Path(location).expanduser(), "--dest")
        names = [path.name for path in self._folder.iterdir()] if self._folder else self._store.list()
        taken = (int(match[0]) for name in names if (match := re.match(r"\d+(?=-[^/]*$)", name)))
        self._numbers = count(max(taken, default=0) + 1)

    def add(self, picture: bytes, prompt: str) -> str:
        """Store a PNG under the next free number, with its prompt as a caption for a later --score."""
        caption = f"{prompt}\n".encode(errors="replace")
        while True:  # another command may be writing here too
            stem = f"{next(self._numbers):04}-{slug(prompt)}"
            if self._create(f"{stem}.txt", caption) and self._create(name := f"{stem}.png", picture):
                return str(self._folder / name) if self._folder else self._store.url(name)

    def _create(self, name: str, content: bytes) -> bool:
        if self._folder is None:
            return self._store.swap(name, None, content)
        with disk_errors(self._folder / name):
            try:
                with (self._folder / name).open("xb") as file:
                    file.write(content)
            except FileExistsError:
                return False
        return True
