"""Training state as checkpoints see it: ranges of logical tensors, with no trace of how an engine packs them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

WEIGHT = "weight"
EMA = "ema"
READERS = 8
"""Threads that read weights at once: one cannot keep a fast disk or the GPU's bus busy."""
PIECE = 2**22
"""Elements in one read: few enough that buffers are reused, since fresh pages cost more than the copy."""

Scalars = dict[str, int | float]


@dataclass(frozen=True)
class Shard:
    """The elements `[start, stop)` of one flattened logical tensor, as a live view of the engine's memory."""

    name: str
    """The component, then the model's own parameter name: `unet.conv_in.weight`, `transformer.….lora_A.weight`."""
    slot: str
    """`weight` for the master weight, `ema`, or the optimizer's name for a piece of its state, such as `exp_avg`."""
    shape: tuple[int, ...]
    """Of the whole tensor in this slot. Factored or block-wise state has another shape than its parameter."""
    start: int
    values: Tensor
    owned: bool = True
    """Several ranks may hold the same elements, but exactly one owns them, and saves them."""

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()


class Stateful(Protocol):
    def shards(self) -> list[Shard]:
        """All that this rank holds of the trained weights and their optimizer state."""

    def scalars(self) -> Scalars:
        """The rest of the state, the same on every rank: the count of updates, the loss scale."""

    def resume(self, scalars: Scalars) -> None:
        """Carry on from `scalars` and from what was just copied into `shards()`. Collective."""


class Weights(Protocol):
    """Stored tensors that can be read piecewise: a base model, a checkpoint, a LoRA file."""

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """The elements `[start, stop)` of the flattened tensor, on the CPU, in the precision they were stored in."""


def fill(shards: Iterable[Shard], weights: Weights) -> None:
    """Copy the stored elements into the shards. The host never holds more than a piece for each reader."""

    def fill_one(shard: Shard) -> None:
        for start in range(shard.start, shard.stop, PIECE):
            piece = weights.read(shard.name, start, min(start + PIECE, shard.stop))
            shard.values.narrow(0, start - shard.start, len(piece)).copy_(piece.to(shard.values.device))

    with ThreadPoolExecutor(READERS) as readers:
        list(readers.map(fill_one, shards))
