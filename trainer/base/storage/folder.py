"""A store on a local or shared file system."""

import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import Failure
from .store import Denied, Entry, read_if_present

UNFINISHED = re.compile(r"\..+\.[0-9a-f]{8}\.unfinished")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_OURS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG)


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def url(self, key: str = "") -> str:
        return str(self.root / key)

    def list(self, prefix: str = "") -> dict[str, Entry]:
        folder, _, start = prefix.rpartition("/")
        with disk_errors(self.root / folder):
            return dict(sorted(self._walk(f"{folder}/" if folder else "", start)))

    def _walk(self, folder: str, start: str = "") -> Iterator[tuple[str, Entry]]:
        # Files come and go under a reader such as `status`.
        with suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                if not entry.name.startswith(start):
                    continue
                if entry.is_dir():
                    yield from self._walk(f"{folder}{entry.name}/")
                    continue
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    yield folder + entry.name, Entry(stat.st_size, str(stat.st_mtime_ns))

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        with disk_errors(self.root / key), (self.root / key).open("rb") as stream:
            stream.seek(start)
            return stream.read(None if stop is None else stop - start)

    def write(self, key: str, content: bytes) -> None:
        replace_file(self.root / key, content)

    def swap(self, key: str, expected: bytes | None, content: bytes) -> bool:
        with locked(self.root / f"{key}.lock"):
            if read_if_present(self, key) != expected:
                return False
            self.write(key, content)
            return True

    def upload(self, key: str, file: Path) -> None:
        _copy(file, self.root / key)

    def download(self, key: str, file: Path) -> None:
        _copy(self.root / key, file)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            if any((self.root / folder).is_symlink() for folder in Path(key).parents[:-1]):
                continue  # a checkpoint linked in from elsewhere is not ours to prune
            with disk_errors(self.root / key):
                (self.root / key).unlink(missing_ok=True)
            with suppress(OSError):  # as in a bucket, a folder lasts as long as it holds something
                for folder in Path(key).parents[:-1]:
                    (self.root / folder).rmdir()

    def sweep(self) -> None:
        ours = {**self.list(".dreamfleet/"), **self.list("checkpoint-")}
        self.delete(key for key in ours if UNFINISHED.fullmatch(Path(key).name))


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Say what went wrong with `path` in the user's terms."""
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        if error.errno in NO_ROOM:
            raise Failure(f"No room for {path}: {error.strerror}. Free some space, then run this again.") from None
        if error.errno in NOT_OURS:
            raise Denied(f"Cannot use {path}: {error.strerror}. Check the path and its permissions.") from None
        raise Failure(f"Cannot use {path}: {error}.") from None


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to fill, which then takes the place of `file` at once, and for good even if the power fails."""
    unfinished = file.with_name(f".{file.name[:50]}.{secrets.token_hex(4)}.unfinished")
    with disk_errors(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield unfinished
            _flush(unfinished)
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)
        with suppress(OSError):  # not every file system can flush a folder
            _flush(file.parent)


def replace_file(file: Path, content: bytes) -> None:
    with replacing(file) as unfinished:
        unfinished.write_bytes(content)


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """One process at a time, where the file system has locks. Lustre is often mounted without."""
    with disk_errors(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        stream = file.open("a")
    with stream:
        with suppress(OSError):
            fcntl.flock(stream, fcntl.LOCK_EX)
        yield


def _copy(source: Path, destination: Path) -> None:
    if source != destination:
        with replacing(destination) as unfinished:
            shutil.copyfile(source, unfinished)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
