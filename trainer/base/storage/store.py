"""The few things that a folder and a bucket can both do."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from ..errors import BadInput, Failure


class Unreachable(Failure):
    """The bucket does not answer, or answers with errors of its own. Later it may."""


class Denied(BadInput):
    """The location does not exist, or is not ours to use."""


class Entry(NamedTuple):
    size: int
    version: str
    """Changes when the content does."""


class Store(Protocol):
    """Files under relative keys with forward slashes. A missing one raises FileNotFoundError, all else a `Failure`."""

    def url(self, key: str = "") -> str:
        """The location as a user would write it."""

    def list(self, prefix: str = "") -> dict[str, Entry]:
        """Every file, at any depth, whose key starts with `prefix`."""

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes `[start, stop)`, or as many of them as there are."""

    def write(self, key: str, content: bytes) -> None:
        """Readers see the old content or the new, never a part."""

    def swap(self, key: str, expected: bytes | None, content: bytes) -> bool:
        """Write only if the file holds `expected`, or with None if there is no such file."""

    def upload(self, key: str, file: Path) -> None:
        """Like `write`, for content of any size."""

    def download(self, key: str, file: Path) -> None:
        """`file` and its folders are created, and it appears whole or not at all."""

    def delete(self, keys: Iterable[str]) -> None:
        """Missing keys are no error."""

    def sweep(self) -> None:
        """Remove what killed writers left unfinished. Only for the holder of the lease, before it starts writing."""


def read_if_present(store: Store, key: str) -> bytes | None:
    try:
        return store.read(key)
    except FileNotFoundError:
        return None


def is_contained(key: str) -> bool:
    """Whether `key`, taken as a path, stays within its folder."""
    return "\0" not in key and not {"", ".", ".."} & set(key.split("/"))
