"""Which rank's file holds which elements."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence

from ...engine.state import Shard
from ...models.weights import DTYPES
from ...state.manifest import Piece, StoredTensor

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
