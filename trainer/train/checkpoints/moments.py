"""AdamW's moments in fp32 from a checkpoint that has them in 8 bits, and the reverse. Some layouts take only one."""

import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...engine.optimizers.adamw import MOMENTS
from ...engine.optimizers.adamw8bit import decoded, encoded
from ...engine.packs import ALIGNMENT
from ...engine.state import EMA, PIECE, READERS, WEIGHT, Shard
from .reader import Checkpoint

PARTS = ("code", "scale")
FORMS = {frozenset(MOMENTS): "fp32", frozenset(f"{moment}_{part}" for moment in MOMENTS for part in PARTS): "8 bits"}


def conversion(stored: Collection[str], wanted: Collection[str]) -> tuple[str, str] | None:
    """The two forms, if these slots are one and the other."""
    was, now = (FORMS.get(frozenset(slots) - {WEIGHT, EMA}) for slots in (stored, wanted))
    return (was, now) if was and now and was != now else None


def fill_converted(checkpoint: Checkpoint, shards: Collection[Shard]) -> None:
    with ThreadPoolExecutor(READERS) as readers:
        list(readers.map(partial(_fill, checkpoint), shards))


def _fill(checkpoint: Checkpoint, shard: Shard) -> None:
    """A shard begins where a block does, and so does each piece."""
    convert = _widened if shard.slot in MOMENTS else _narrowed
    at_once = PIECE // ALIGNMENT if shard.slot.endswith("_scale") else PIECE
    for start in range(shard.start, shard.stop, at_once):
        piece = shard.values.detach()[start - shard.start :][:at_once]
        piece.copy_(convert(checkpoint, shard.name, shard.slot, start, start + len(piece)).flatten()[: len(piece)])


def _widened(checkpoint: Checkpoint, name: str, moment: str, start: int, stop: int) -> Tensor:
    codes = _in_blocks(checkpoint.read(name, start, stop, f"{moment}_code"))
    scales = checkpoint.read(name, start // ALIGNMENT, start // ALIGNMENT + len(codes), f"{moment}_scale")
    return decoded(moment, codes, scales[:, None])


def _narrowed(checkpoint: Checkpoint, name: str, slot: str, start: int, stop: int) -> Tensor:
    """To the nearest code, so that all ranks that hold a block agree on it."""
    moment, _, part = slot.rpartition("_")
    if part == "scale":
        size = math.prod(checkpoint.manifest.tensors[moment][name].shape)
        start, stop = start * ALIGNMENT, min(stop * ALIGNMENT, size)
    return encoded(moment, _in_blocks(checkpoint.read(name, start, stop, moment)), torch.round)[PARTS.index(part)]


def _in_blocks(values: Tensor) -> Tensor:
    return pad(values, (0, -len(values) % ALIGNMENT)).view(-1, ALIGNMENT)
