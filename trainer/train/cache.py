"""Tensors that are computed once, by one rank, and kept on every node's disk under a key made from their inputs."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from statistics import mean
from typing import Any, TypeVar

import safetensors.torch
import torch

from ..base.console import progress
from ..base.errors import BadInput
from ..base.storage import open_store
from ..base.storage.scratch import require_space
from ..base.threads import one_ahead
from ..families.model import Tensors
from .runtime import Runtime

T = TypeVar("T")

IN_MEMORY = 64
"""Entries that stay in memory, which covers a subject's photos and prompts. The rest come from the page cache."""
SAMPLE = 16
"""Entries from whose size that of the others is foretold. Unpadded prompts differ."""


class Cache:
    def __init__(self, folder: Path, *recipe: object) -> None:
        """`recipe` is all that decides an entry's value, apart from its key."""
        self._folder = folder / _digest(repr(recipe))
        self._store = open_store(str(self._folder))
        self.get = lru_cache(IN_MEMORY)(self._read)

    def missing(self, items: Mapping[str, T], runtime: Runtime) -> dict[str, T]:
        """The items that any node lacks. Collective."""
        absent = [key for key in items if not _is_whole(self.path(key))] if runtime.world.is_node_leader else []
        anywhere = set().union(*runtime.world.gather(absent))
        return {key: item for key, item in items.items() if key in anywhere}

    def fill(
        self,
        label: str,
        items: Mapping[str, T],
        compute: Callable[[Any], Tensors],
        runtime: Runtime,
        load: Callable[[T], object] = lambda item: item,
    ) -> None:
        """Share the work out among the ranks, and the results among the nodes. Collective.

        `compute` is given what `load` makes of an item, and meanwhile the next is loaded.
        """
        world, keys = runtime.world, list(items)
        loaded = one_ahead(load, (items[key] for key in keys[world.rank :: world.size]))
        with progress(label, len(items), unit="item") as meter, torch.no_grad(), closing(loaded):
            for number, turn in enumerate(runtime.chunks(keys)):
                entries = {key: _serialise(compute(next(loaded))) for key in turn[world.rank :: world.size]}
                self._write(runtime.spread(entries))
                meter.advance(len(turn))
                self._require_room(label, keys, range(number * world.size, (number + 1) * world.size), runtime)
        world.barrier()

    def _require_room(self, label: str, keys: Sequence[str], written: range, runtime: Runtime) -> None:
        """Once a `SAMPLE` has been written, refuse now what would fill the disk later. Collective."""

        def check() -> None:
            size = mean(self.path(key).stat().st_size for key in keys[:SAMPLE])
            left = sum(not self.path(key).exists() for key in keys)
            require_space(self._folder, int(size * left), f"the cache of {left:,} more {label.lower()}", "--work_dir")

        if SAMPLE - 1 in written and written.stop < len(keys):
            runtime.world.barrier()
            runtime.world.on_every_rank(lambda: check() if runtime.world.is_node_leader else None)

    def path(self, key: str) -> Path:
        return self._folder / f"{_digest(key)}.safetensors"

    def _read(self, key: str) -> Tensors:
        return safetensors.torch.load(self.path(key).read_bytes())

    def _write(self, entries: Mapping[str, bytes]) -> None:
        for key, content in entries.items():
            self._store.write(self.path(key).name, content)


def require_finite(tensors: Tensors, problem: str) -> Tensors:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise BadInput(problem)
    return tensors


def _is_whole(file: Path) -> bool:
    try:
        with safetensors.safe_open(file, "pt"):
            return True
    except (OSError, safetensors.SafetensorError):
        return False


def _serialise(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
