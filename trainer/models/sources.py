"""Where a model's files are: in a folder, in a bucket or on the Hub."""

import hashlib
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ..base import storage
from ..base.errors import BadInput, Failure
from ..base.storage.folder import replace_file
from . import layout
from .headers import LARGEST_HEADER, TensorInfo, check_complete, is_safetensors, read_head, read_header
from .pickles import read_pickle

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".bin", ".pt", ".pth", ".gguf")
USUAL_HEADER = 1 << 20


class Source(ABC):
    """A tree of files, named by their relative paths, that are brought to this node only when asked for."""

    label: str
    file: str | None = None
    """The one file that the user named, if they did not name the whole tree."""
    unreachable: Failure | None = None
    """Why only what an earlier run downloaded can be seen."""

    @abstractmethod
    def files_in(self, folder: str = "") -> list[str]:
        """The names of the files directly in a folder of the tree."""

    @abstractmethod
    def fetch(self, paths: Iterable[str]) -> Path:
        """A local folder that holds these files."""

    def fetch_head(self, path: str) -> Path:
        """A local file that holds at least the header of a safetensors file."""
        return self.fetch([path]) / path

    def lacks(self, message: str) -> Failure:
        """The error for something that is not among the files."""
        return self.unreachable or BadInput(f"{self.label} {message}")

    def tensors(self, paths: list[str], *, weights: bool) -> dict[str, TensorInfo]:
        """What these files hold. Without `weights`, the values may be absent."""
        tensors: dict[str, TensorInfo] = {}
        for path in paths:
            if not path.endswith(".safetensors") and not is_safetensors(self.fetch(paths) / path):
                tensors |= read_pickle(self.fetch(paths) / path)
                continue
            file = self.fetch(paths) / path if weights else self.fetch_head(path)
            if weights:
                check_complete(file)
            tensors |= read_header(file).tensors
        return tensors

    def metadata(self, path: str) -> dict[str, str]:
        """The notes in a file's header. A pickle has none."""
        file = self.fetch_head(path) if path.endswith(".safetensors") else self.fetch([path]) / path
        return read_header(file).metadata if is_safetensors(file) else {}

    def only_file(self, what: str, usual: str | None = None) -> str:
        """The file that the user named, or else the one that they must have meant."""
        names = [name for name in self.files_in() if name.lower().endswith(WEIGHT_SUFFIXES) and name[0] != "."]
        names = [name for name in names if name.endswith(".safetensors")] or names
        if chosen := self.file or (usual if usual in names else names[0] if len(names) == 1 else None):
            return chosen
        if names:
            raise BadInput(f"{self.label} holds several files ({', '.join(names[:6])}). Name the one to use.")
        raise self.lacks(f"holds no {what}.")


@dataclass
class Folder(Source):
    label: str
    root: Path
    file: str | None = None

    def files_in(self, folder: str = "") -> list[str]:
        return layout.files_in(self.root / folder)

    def fetch(self, paths: Iterable[str]) -> Path:
        return self.root


class Bucket(Source):
    def __init__(self, url: str, cache_dir: Path) -> None:
        self.label, self._cache_dir = url, cache_dir
        self._prefix = url
        if url.lower().endswith(WEIGHT_SUFFIXES):
            self._prefix, _, self.file = url.rpartition("/")
        self._store = storage.open_with_retries(self._prefix)
        self._entries = self._store.list(self.file or "")
        if not self._entries or (self.file and self.file not in self._entries):
            raise BadInput(f"There is nothing at {url}. Check the URL, or put the model there with `dreamfleet fetch`.")
        if self.file and self.file.startswith(layout.PEFT_STEM):
            self._entries |= self._store.list(layout.PEFT_CONFIG)

    def files_in(self, folder: str = "") -> list[str]:
        return names_in(self._entries, folder)

    def fetch(self, paths: Iterable[str]) -> Path:
        return storage.local_copy(self._prefix, self._cache_dir, select=set(paths).__contains__)

    def fetch_head(self, path: str) -> Path:
        name = hashlib.blake2b(repr((self._prefix, path, self._entries[path])).encode(), digest_size=16).hexdigest()
        file = self._cache_dir / "models" / "heads" / name
        return keep_head(file, f"{self._prefix}/{path}", lambda size: self._store.read(path, 0, size))


def names_in(paths: Iterable[str], folder: str) -> list[str]:
    return sorted(name for parent, _, name in (path.rpartition("/") for path in paths) if parent == folder and name)


def keep_head(file: Path, label: str, read_start: Callable[[int], bytes]) -> Path:
    """Download the header of a remote safetensors file, once."""
    if not file.exists():
        start = read_start(USUAL_HEADER)
        if USUAL_HEADER < (size := 8 + int.from_bytes(start[:8], "little")) <= LARGEST_HEADER:
            start = read_start(size)
        replace_file(file, read_head(io.BytesIO(start), label))
    return file


def locate(location: str, cache_dir: Path, revision: str | None = None) -> Source:
    """What exists on this machine wins over a Hub model of the same name."""
    if storage.is_remote(location):
        return Bucket(location.rstrip("/"), cache_dir)
    path = Path(location).expanduser().absolute()
    if location and path.is_dir():
        return Folder(location, path)
    if path.is_file():
        return Folder(location, path.parent, None if path.suffix == ".json" else path.name)

    from .hub import Hub

    if hub := Hub.from_url(location, cache_dir, revision):
        return hub
    if "://" in location:
        raise BadInput("A model's URL must begin with s3://, or be that of its page on the Hub. Download it first.")
    match = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(?:/(.+))?", location, re.ASCII)
    if not match or location.lower().endswith(WEIGHT_SUFFIXES) != bool(match[3]):
        raise BadInput(
            f"There is no {location or 'model named'} on this machine, and a Hub name looks like owner/model."
        )
    if Path(match[1]).is_dir():
        raise BadInput(f"There is no {path}. If a Hub model is meant, give the URL of its page.")
    return Hub(location, f"{match[1]}/{match[2]}", match[3], revision, cache_dir)
