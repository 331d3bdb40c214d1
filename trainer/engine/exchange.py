"""Putting the moving average in the place of the master weights for a while, with no room for a copy of either."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

PIECE = 2**21
HALF_A_BF16_STEP = 1 << 15


@contextmanager
def exchanged(weights: Tensor, average: Tensor) -> Iterator[None]:
    """`weights` hold the fp32 `average` meanwhile. Afterwards both are as they were, bit for bit."""
    # A bf16 is the upper half of an fp32. Adding half a step beforehand rounds it to nearest, ties away from zero.
    is_bf16 = weights.dtype == torch.bfloat16
    place = average.view(torch.bfloat16)[1::2] if is_bf16 else average
    if is_bf16:
        average.view(torch.int32).add_(HALF_A_BF16_STEP)
    _swap(weights, place)
    try:
        yield
    finally:
        _swap(weights, place)
        if is_bf16:
            average.view(torch.int32).sub_(HALF_A_BF16_STEP)


def _swap(first: Tensor, second: Tensor) -> None:
    for one, other in zip(first.split(PIECE), second.split(PIECE), strict=True):
        kept = one.clone()
        one.copy_(other)
        other.copy_(kept)
