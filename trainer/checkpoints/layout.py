"""Which rank's file holds which elements."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence

import torch

from ..engine.state import Shard
from ..storage.manifest import Piece, StoredTensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Tensors = dict[str, dict[str, StoredTensor]]


def describe(shards: Sequence[Shard]) -> bytes:
    """What one rank owns. Compressed, because every rank's description travels to every other."""
    rows = [(s.slot, s.name, s.shape, DTYPE_NAMES[s.values.dtype], s.start, s.stop) for s in shards if s.owned]
    return zlib.compress(json.dumps(rows).encode(), 1)


def combine(descriptions: Sequence[bytes]) -> Tensors:
    """The manifest's tensors, from each rank's description. A rank that owns no element has no file."""
    pieces: dict[tuple[str, str, tuple[int, ...], str], list[Piece]] = defaultdict(list)
    file = 0
    for description in descriptions:
        rows = json.loads(zlib.decompress(description))
        for slot, name, shape, dtype, start, stop in rows:
            pieces[slot, name, tuple(shape), dtype] += [Piece(file, start, stop)] if stop > start else []
        file += any(stop > start for *_, start, stop in rows)
    tensors: Tensors = defaultdict(dict)
    for (slot, name, shape, dtype), found in pieces.items():
        try:
            tensors[slot][name] = StoredTensor.from_pieces(shape, dtype, found)
        except ValueError as error:
            raise ValueError(f"The engine's shards of {name} ({slot}) do not tile it: {error}") from None
    return dict(tensors)
