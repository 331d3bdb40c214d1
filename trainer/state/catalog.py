"""The checkpoints in an output: which there are, and removing those of our files that no longer count."""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ..base.errors import BadInput
from ..base.storage.retry import open_with_retries
from ..base.storage.store import Entry, Store
from .manifest import MANIFEST, SHARD_NAME, Damaged, Manifest

FOLDER = re.compile(r"checkpoint-(0|[1-9][0-9]*)")


def folder_of(step: int) -> str:
    return f"checkpoint-{step}/"


@dataclass(frozen=True)
class Saved:
    """A folder that is, or was meant to be, a checkpoint."""

    store: Store
    prefix: str
    files: Mapping[str, Entry]

    @classmethod
    def at(cls, store: Store, prefix: str = "") -> "Saved":
        return cls(store, prefix, {key.removeprefix(prefix): entry for key, entry in store.list(prefix).items()})

    @property
    def url(self) -> str:
        return self.store.url(self.prefix)

    @property
    def is_committed(self) -> bool:
        return MANIFEST in self.files

    @property
    def shards(self) -> list[str]:
        return [name for name in self.files if SHARD_NAME.fullmatch(name)]

    @property
    def version(self) -> str:
        """Changes with any of its files."""
        return hashlib.blake2b(repr((self.prefix, sorted(self.files.items()))).encode(), digest_size=16).hexdigest()

    def manifest(self) -> Manifest:
        """Raises `Damaged` unless every file that it lists is there in full. Their content is checked when read."""
        try:
            manifest = Manifest.decode(self.store.read(self.prefix + MANIFEST), self.store.url(self.prefix + MANIFEST))
        except FileNotFoundError:
            raise Damaged(f"{self.url} has no {MANIFEST}") from None
        for file in manifest.files:
            url = self.store.url(self.prefix + file.name)
            if file.name not in self.files:
                raise Damaged(f"{url} is missing")
            if self.files[file.name].size != file.size:
                raise Damaged(f"{url} has {self.files[file.name].size:,} bytes instead of {file.size:,}")
        return manifest

    def remove(self) -> None:
        """The manifest goes first, so that what a kill leaves behind is plainly partial."""
        if self.is_committed:
            self.store.delete([self.prefix + MANIFEST])
        self.remove_shards()

    def remove_shards(self, but: Collection[str] = ()) -> None:
        self.store.delete(self.prefix + name for name in self.shards if name not in but)


def find_checkpoints(store: Store) -> dict[int, Saved]:
    """By step, newest first, complete or not."""
    folders: dict[int, dict[str, Entry]] = {}
    for key, entry in store.list("checkpoint-").items():
        folder, _, name = key.partition("/")
        if name and (match := FOLDER.fullmatch(folder)):
            folders.setdefault(int(match[1]), {})[name] = entry
    return {step: Saved(store, folder_of(step), folders[step]) for step in sorted(folders, reverse=True)}


def complete_manifests(store: Store) -> Iterator[Manifest]:
    """Newest first."""
    for saved in find_checkpoints(store).values():
        try:
            if saved.is_committed:
                yield saved.manifest()
        except Damaged:
            continue


def complete_versions(store: Store) -> Iterator[str]:
    for saved in find_checkpoints(store).values():
        with suppress(BadInput):  # damaged, or of a later format
            saved.manifest()
            yield saved.version


def named_folder(name: str, output: Store, timeout: float) -> Saved:
    """What --resume_from_checkpoint names: one of the output's checkpoints, or a location."""
    name = name.rstrip("/")
    return Saved.at(output, f"{name}/") if FOLDER.fullmatch(name) else Saved.at(open_with_retries(name, timeout))


def named_checkpoint(name: str, output: Store, timeout: float) -> Saved:
    saved = named_folder(name, output, timeout)
    if not saved.is_committed:
        steps = sorted(step for step, other in find_checkpoints(output).items() if other.is_committed)
        choices = ", ".join(["latest", *(folder_of(step).rstrip("/") for step in steps)])
        raise BadInput(f"--resume_from_checkpoint: {saved.url} is not a complete checkpoint. Choose from: {choices}.")
    return saved
