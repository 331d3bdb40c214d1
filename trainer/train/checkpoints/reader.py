"""Reading ranges of a checkpoint's tensors straight from where it is stored, each byte checked against its hash."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.errors import BadInput
from ...base.storage import Store, open_with_retries
from ...config import Settings
from ...engine.state import WEIGHT, Shard
from ...models.weights import DTYPES
from ...state.catalog import Saved, find_checkpoints
from ...state.manifest import DIGEST_SIZE, MANIFEST, Damaged, Manifest, ShardFile, piece_key

WINDOW = 8 << 20
"""The most that one request reads. With READERS, this bounds the memory that restoring needs."""
READERS = 8


class Extent(NamedTuple):
    """Bytes of a file, and the elements that they are for."""

    start: int
    stop: int
    dtype: torch.dtype
    destination: Tensor


class ShardReader:
    def __init__(self, store: Store, prefix: str, file: ShardFile) -> None:
        self.store = store
        self.key = prefix + file.name
        self.file = file
        self._hashes = self._fetch(file.body_size, file.size)
        if hashlib.sha256(self._hashes).hexdigest() != file.blocks_sha256:
            raise self._damaged("does not match its hash")
        head_size = 8 + int.from_bytes(self.read(0, 8), "little")
        header = json.loads(self.read(8, head_size))
        header.pop("__metadata__", None)
        self.offsets: dict[str, int] = {key: head_size + entry["data_offsets"][0] for key, entry in header.items()}

    def read(self, start: int, stop: int) -> bytearray:
        block = self.file.block_size
        first, last = start // block * block, min(math.ceil(stop / block) * block, self.file.body_size)
        content = memoryview(self._fetch(first, last))
        for offset in range(first, last, block):
            index = offset // block * DIGEST_SIZE
            if hashlib.sha256(content[offset - first :][:block]).digest() != self._hashes[index : index + DIGEST_SIZE]:
                raise self._damaged(f"does not match its hash at byte {offset:,}")
        return bytearray(content[start - first : stop - first])

    def fill(self, extents: Sequence[Extent]) -> None:
        """With one request, so the extents should be neighbours."""
        first = extents[0].start
        content = torch.frombuffer(self.read(first, max(extent.stop for extent in extents)), dtype=torch.uint8)
        for start, stop, dtype, destination in extents:
            destination.copy_(content[start - first : stop - first].view(dtype))

    def neighbours(self, extents: Iterable[Extent]) -> Iterator[list[Extent]]:
        """Groups within one window that have no whole unwanted block between them."""
        group: list[Extent] = []
        for extent in sorted(extents, key=lambda extent: extent.start):
            if group and (
                extent.start // WINDOW != group[0].start // WINDOW
                or extent.start - group[-1].stop >= self.file.block_size
            ):
                yield group
                group = []
            group.append(extent)
        yield group

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            return self.store.read(self.key, start, stop)
        except FileNotFoundError:
            raise self._damaged("is missing") from None

    def _damaged(self, how: str) -> Damaged:
        return Damaged(f"{self.store.url(self.key)} {how}")


class Checkpoint:
    def __init__(self, store: Store, prefix: str, manifest: Manifest) -> None:
        self.store = store
        self.prefix = prefix
        self.manifest = manifest
        self._readers: dict[int, ShardReader] = {}

    @property
    def step(self) -> int:
        return self.manifest.step

    @cached_property
    def settings(self) -> Settings:
        """Of the run that saved it."""
        stored = self.manifest.settings
        return Settings.model_validate({name: stored[name] for name in stored if name in Settings.model_fields})

    def shapes(self, slot: str = WEIGHT) -> dict[str, tuple[int, ...]]:
        """Empty if the checkpoint has no such slot."""
        return {name: tensor.shape for name, tensor in self.manifest.tensors.get(slot, {}).items()}

    def read(self, name: str, start: int, stop: int, slot: str = WEIGHT) -> Tensor:
        tensor = self.manifest.tensors[slot][name]
        values = torch.empty(stop - start, dtype=DTYPES[tensor.dtype])
        self.fill([Shard(name, slot, tensor.shape, start, values)])
        return values

    def fill(self, shards: Iterable[Shard]) -> None:
        """Copy the stored elements into the shards, converting them to the shards' precision."""
        wanted: dict[int, list[tuple[str, int, torch.dtype, Tensor]]] = defaultdict(list)
        for shard in shards:
            tensor, values = self.manifest.tensors[shard.slot][shard.name], shard.values.detach().view(-1)
            if not 0 <= shard.start <= shard.stop <= math.prod(tensor.shape):
                raise IndexError(f"[{shard.start}, {shard.stop}) is not within {shard.name}, of shape {tensor.shape}")
            for piece in tensor.pieces(shard.start, shard.stop) if len(values) else ():
                start, stop = max(piece.start, shard.start), min(piece.stop, shard.stop)
                key = piece_key(shard.name, shard.slot, piece.start, piece.stop)
                part = values[start - shard.start : stop - shard.start]
                wanted[piece.file].append((key, start - piece.start, DTYPES[tensor.dtype], part))

        with ThreadPoolExecutor(READERS, "shard-reader") as threads:
            requests = []
            for reader, parts in zip(threads.map(self._reader, wanted), wanted.values(), strict=True):
                extents = (
                    extent
                    for key, skipped, dtype, part in parts
                    for extent in _extents(reader.offsets[key] + skipped * dtype.itemsize, dtype, part)
                )
                requests += [(reader, group) for group in reader.neighbours(extents)]
            list(threads.map(lambda request: request[0].fill(request[1]), requests))

    def _reader(self, file: int) -> ShardReader:
        if file not in self._readers:
            self._readers[file] = ShardReader(self.store, self.prefix, self.manifest.files[file])
        return self._readers[file]


def _extents(offset: int, dtype: torch.dtype, destination: Tensor) -> Iterator[Extent]:
    """Cut at the windows' edges."""
    while len(destination):
        count = min(len(destination), (WINDOW - offset % WINDOW) // dtype.itemsize)
        yield Extent(offset, offset + count * dtype.itemsize, dtype, destination[:count])
        offset, destination = offset + count * dtype.itemsize, destination[count:]


def open_checkpoint(location: str | Path) -> Checkpoint:
    """The checkpoint at `location`, or the newest one of the output there. Nothing is copied to this machine's disk."""
    store = open_with_retries(location)
    if MANIFEST in store.list(MANIFEST):
        saved: Saved | None = Saved.at(store)
    else:
        saved = next((saved for saved in find_checkpoints(store).values() if saved.is_committed), None)
    if saved is None:
        raise BadInput(
            f"{store.url()} is not a complete checkpoint: it has no {MANIFEST}. "
            "`dreamfleet status OUTPUT_DIR` lists the complete ones."
        )
    return Checkpoint(store, saved.prefix, saved.manifest())
