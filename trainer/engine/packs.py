"""Named parameters laid end to end in one flat tensor, and the way back from a slice of it to their names.

Hooks, collectives and optimizer kernels all cost time per tensor. With one tensor per block instead of thirty, a step
waits for the GPU rather than for Python.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from .state import Shard

ALIGNMENT = 256
"""Parameters and ranks' slices start at multiples of this, so that no block of 8-bit state straddles two of them."""


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Span:
    """`length` elements of a parameter, from its element `start` on, which lie at `offset` in a flat tensor."""

    name: str
    shape: tuple[int, ...]
    start: int
    offset: int
    length: int

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.length]


class Pack:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]], ranks: int) -> None:
        self.names = tuple(shapes)
        self.spans: list[Span] = []
        self._sections: list[int] = []  # each parameter, then its padding if it has any
        self._places: list[int] = []
        offset = 0
        for name, shape in shapes.items():
            length = math.prod(shape)
            self.spans.append(Span(name, shape, 0, offset, length))
            self._places.append(len(self._sections))
            self._sections += filter(None, (length, -length % ALIGNMENT))
            offset += round_up(length, ALIGNMENT)
        self.numel = round_up(offset, ALIGNMENT * ranks)
        self._sections += filter(None, (self.numel - offset,))

    def unpack(self, flat: Tensor) -> list[Tensor]:
        """The parameters as views. One split, so that the backward pass assembles the gradient in one copy."""
        sections = flat.split_with_sizes(self._sections)
        return [sections[place].view(span.shape) for place, span in zip(self._places, self.spans, strict=True)]

    def window(self, start: int, length: int, offset: int = 0) -> list[Span]:
        """Each parameter's share of the elements `[start, start + length)`, if those are stored from `offset` on.

        A parameter outside the window gets an empty span, so that all ranks list the same parameters.
        """
        spans = []
        for span in self.spans:
            first = max(span.offset, start)
            count = min(span.offset + span.length, start + length) - first
            place = (first - span.offset, offset + first - start, count) if count > 0 else (0, 0, 0)
            spans.append(Span(span.name, span.shape, *place))
        return spans


@dataclass(frozen=True, eq=False)
class Partition:
    """A flat tensor of weights that this rank holds, and which parameters lie where in it."""

    weights: Tensor
    spans: list[Span]
    owned: bool = True

    def shards(self, slot: str, flat: Tensor) -> Iterator[Shard]:
        """`flat`, which has one value for each of `weights`, cut up by parameter."""
        for span in self.spans:
            if span.length:
                yield Shard(span.name, slot, span.shape, span.start, span.of(flat.detach()), self.owned)
