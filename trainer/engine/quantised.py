"""Frozen matrices stored in 8-bit floats, with a scale for every 256 values, and decoded for the length of a call.

Without a scale, small weights fall below the format's range. A scale is a power of two, so applying it rounds nothing.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from .packs import ALIGNMENT, Pack, Partition
from .state import WEIGHT, Weights, fill

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
LEAST_EXPONENT = -24
"""Of a scale that fp16 can hold."""
ROWS_AT_ONCE = 2**16


def load(pack: Pack, weights: Weights, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Codes and scales. Only this one pack is ever on the device in `dtype`."""
    flat = torch.zeros(pack.numel, dtype=dtype, device=device)
    fill(Partition(flat, pack.spans).shards(WEIGHT, flat), weights)
    return encode(flat)


def encode(flat: Tensor) -> tuple[Tensor, Tensor]:
    rows = flat.view(-1, ALIGNMENT)  # packs align their parameters, so no row holds two
    codes, scales = torch.empty_like(rows, dtype=FP8), rows.new_empty(len(rows), 1)
    for values, its_codes, its_scales in zip(
        *(each.split(ROWS_AT_ONCE) for each in (rows, codes, scales)), strict=True
    ):
        exponents = (values.abs().amax(1, keepdim=True).float() / LARGEST).log2().ceil().clamp(min=LEAST_EXPONENT)
        its_scales.copy_(exponents.exp2())
        its_codes.copy_(values.float() / its_scales)
    return codes, scales


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.to(scales.dtype).mul_(scales).view(-1)


@cache
def compiled_decode() -> Callable[[Tensor, Tensor], Tensor]:
    """In one pass."""
    return torch.compile(decode, dynamic=False)
