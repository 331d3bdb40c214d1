"""One rank's shard file, written so that training waits only for the copy out of the GPU.

The file is cut into chunks. Copiers fill host buffers with them, and writers hash and store the buffers and hand
them back. With buffers for the whole state, the copy never waits for the disk; with fewer, it waits as much as it must.

The buffers are ordinary memory, reached through a small pinned one for each copier. Pinning them all would cost more
than the copy itself on the first save, and hold that memory for the rest of the run.
"""

import hashlib
import math
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...base.storage.folder import disk_errors
from ...engine.state import Shard
from ...models.headers import encode_header
from ...state.manifest import DIGEST_SIZE, ShardFile, piece_key
from .layout import DTYPE_NAMES

CHUNK = 16 << 20
COPIERS = 8
WRITERS = 4
LEAST_MEMORY = (COPIERS + WRITERS) * CHUNK
BLOCK_HASHES = "blocks_sha256"

Parts = list[tuple[int, Tensor]]
"""Bytes, each with its offset in their chunk."""


class ShardWriter:
    def __init__(self, file: Path, shards: Sequence[Shard], memory: int = LEAST_MEMORY) -> None:
        self.file = file
        self._block_size = _block_size(sum(shard.values.nbytes for shard in shards))
        self._body_size, self._chunks = _lay_out(shards, self._block_size)
        self._buffers: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()
        self._vacancies = threading.Semaphore(max(memory, LEAST_MEMORY) // CHUNK)
        self._copying = True
        self._copier = threading.local()
        self._writers = ThreadPoolExecutor(WRITERS, "shard-writer")
        self._hashes: list[Future[bytes]] = []

    def copy_out(self) -> None:
        """When this returns, the shards may change."""
        with disk_errors(self.file):
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.touch()
        gpu = next((part.device for parts in self._chunks for _, part in parts if part.is_cuda), None)
        if gpu:
            torch.cuda.synchronize(gpu)
        with ThreadPoolExecutor(COPIERS, "shard-copier") as copiers:
            self._hashes = list(copiers.map(self._copy, range(len(self._chunks))))
        self._copying = False
        self._chunks, self._buffers = [], queue.SimpleQueue()

    def finish(self, *, durable: bool) -> ShardFile:
        """Wait for the file. `durable`: until it would survive a power cut, which a staged one need not."""
        self._writers.shutdown()
        with disk_errors(self.file):
            table = b"".join(hashes.result() for hashes in self._hashes)
            self._store(self._body_size, table, flush=durable)
        return ShardFile(
            name=self.file.name,
            size=self._body_size + len(table),
            block_size=self._block_size,
            blocks_sha256=hashlib.sha256(table).hexdigest(),
        )

    def _copy(self, index: int) -> "Future[bytes]":
        parts, size = self._chunks[index], min(CHUNK, self._body_size - index * CHUNK)
        self._vacancies.acquire()
        try:
            try:
                buffer = self._buffers.get_nowait()  # its pages are mapped already, which is most of a copy's cost
            except queue.Empty:
                buffer = np.empty(min(CHUNK, self._body_size), np.uint8)
            # numpy copies on this thread alone, where torch would start a team of its own for each copier.
            for offset, part in self._through_pinned(parts, size):
                buffer[offset : offset + len(part)] = part.numpy()
        except BaseException:
            self._vacancies.release()
            raise
        return self._writers.submit(self._write, index, buffer, size)

    def _through_pinned(self, parts: Parts, size: int) -> Parts:
        gpu = next((part.device for _, part in parts if part.is_cuda), None)
        if gpu is None:
            return parts
        if not hasattr(self._copier, "stream"):
            torch.cuda.set_device(gpu)  # or this thread would open a context on GPU 0
            self._copier.stream = torch.cuda.Stream(gpu)
            self._copier.pinned = torch.empty(CHUNK, dtype=torch.uint8, pin_memory=True)
        with torch.cuda.stream(self._copier.stream):
            for offset, part in parts:
                self._copier.pinned[offset : offset + len(part)].copy_(part, non_blocking=True)
        self._copier.stream.synchronize()
        return [(0, self._copier.pinned[:size])]

    def _write(self, index: int, buffer: np.ndarray, size: int) -> bytes:
        try:
            content = buffer.data[:size]
            self._store(index * CHUNK, content)
            starts = range(0, size, self._block_size)
            return b"".join(hashlib.sha256(content[start : start + self._block_size]).digest() for start in starts)
        finally:
            if self._copying:
                self._buffers.put(buffer)
            self._vacancies.release()

    def _store(self, offset: int, content: bytes | memoryview, *, flush: bool = False) -> None:
        with self.file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(content)
            if flush:
                stream.flush()
                os.fsync(stream.fileno())


def _block_size(size: int) -> int:
    """Small enough that a reader fetches little besides what it needs, large enough that the hashes are few."""
    return min(max(1 << (size // 4096).bit_length(), 4 << 10), 1 << 20)


def _lay_out(shards: Sequence[Shard], block_size: int) -> tuple[int, list[Parts]]:
    """The size of the file up to its hashes, and what each of its chunks is made of."""
    values = {piece_key(s.name, s.slot, s.start, s.stop): s.values.detach().reshape(-1) for s in shards}
    entries = {key: (DTYPE_NAMES[value.dtype], tuple(value.shape)) for key, value in values.items()}
    blocks = 0
    while True:  # the header counts the blocks, and is itself in them
        head, offsets = encode_header(entries | {BLOCK_HASHES: ("U8", (blocks, DIGEST_SIZE))}, {})
        if blocks == (blocks := math.ceil(offsets[BLOCK_HASHES] / block_size)):
            break
    contents = [(0, torch.frombuffer(bytearray(head), dtype=torch.uint8))]
    contents += [(offsets[key], value.view(torch.uint8)) for key, value in values.items()]
    chunks: dict[int, Parts] = defaultdict(list)
    for offset, content in contents:
        for index in range(offset // CHUNK, math.ceil((offset + len(content)) / CHUNK)):
            lead = offset - index * CHUNK
            chunks[index].append((max(lead, 0), content[max(-lead, 0) : CHUNK - lead]))
    return offsets[BLOCK_HASHES], [chunks[index] for index in range(len(chunks))]
