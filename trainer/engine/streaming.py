"""Blocks whose weights lie in pinned host memory, and are copied to the device while the block before them computes.

A copy is an ordinary tensor of the computing stream, and lives for as long as anything refers to it. A copying stream
touches it only between two waits: it first waits for the computing one, whose kernels may still use that memory, and
the computing one waits for it before the tensor is used or freed.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..base.errors import BadInput

Block = tuple[Tensor, ...]


def pinned_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In pages of its own. torch's pinned allocator may round a size up to a power of two, and keeps what is freed."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(*shape)
    if device.type == "cuda":
        with suppress(OSError):  # a kernel may have no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        tensor.zero_()  # on all cores, where the driver would have one fault in every page
        if code := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
            raise BadInput(
                f"The driver refused to pin more host memory for the weights (CUDA error {code}). Free some, or "
                "choose a leaner layout with a lower --host_memory."
            )
        weakref.finalize(tensor, _unpin, tensor.data_ptr(), pages, device).atexit = False
    return tensor


def _unpin(address: int, pages: mmap.mmap, device: torch.device) -> None:
    """Is given the `pages` so that they stay mapped until now."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


class Streamer:
    """Expects the block that followed the last two the last time. That covers both passes, sampling, and any model."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._inbound, self._outbound = self._streams.Stream(), self._streams.Stream()
        self._recent = (0, 0)
        self._followers: dict[tuple[int, int], Block] = {}
        self._expected: Block | None = None
        self._copy: Block = ()
        self._leaving: Block = ()
        weakref.finalize(self, self._streams.synchronize, device).atexit = False  # a copy may still be on its way

    def fetch(self, block: Block) -> Block:
        """`block` on the device, ready for the current stream."""
        if block is not self._expected:
            self._begin_copying(block)
        self._streams.current_stream().wait_stream(self._inbound)
        fetched = self._copy

        self._followers[self._recent] = block
        self._recent = (self._recent[1], id(block))
        follower = self._followers.get(self._recent, block)
        if follower is not block:  # where a pass turns round, a block follows itself and stays
            self._begin_copying(follower)
        return fetched

    def send_back(self, copy: Block, block: Block) -> None:
        """Write a changed `copy` over `block`, which may be fetched again only after `settle`."""
        self._streams.current_stream().wait_stream(self._outbound)
        self._leaving = copy
        self._transfer(self._outbound, copy, block)

    def settle(self) -> None:
        """Blocks have changed: later copies follow those that were sent back, and one made ahead is out of date."""
        for stream in (self._inbound, self._outbound):
            self._streams.current_stream().wait_stream(stream)
        self._expected, self._copy, self._leaving = None, (), ()

    def _begin_copying(self, block: Block) -> None:
        self._streams.current_stream().wait_stream(self._inbound)
        self._expected, self._copy = None, ()  # a wrong guess makes room first
        self._expected, self._copy = block, tuple(torch.empty_like(each, device=self._device) for each in block)
        self._transfer(self._inbound, block, self._copy)

    def _transfer(self, stream: Any, sources: Block, targets: Block) -> None:
        stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
