"""One half of each token times the GELU of the other half, as one pass in each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS = tl.constexpr(2048)


def geglu(halves: Tensor) -> Tensor:
    return _Geglu.apply(halves.contiguous())


class _Geglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, halves: Tensor) -> Tensor:
        ctx.save_for_backward(halves)
        output = halves.new_empty(*halves.shape[:-1], halves.shape[-1] // 2)
        _launch(_forward, output, halves)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (halves,) = ctx.saved_tensors
        of_halves = torch.empty_like(halves)
        _launch(_backward, gradient.contiguous(), halves, of_halves)
        return of_halves


def _launch(kernel: Any, narrow: Tensor, *wide: Tensor) -> None:
    kernel[(-(-narrow.numel() // COLUMNS.value),)](narrow, *wide, narrow.numel(), narrow.shape[-1], num_warps=8)


@triton.jit
def _forward(output: tl.tensor, halves: tl.tensor, count: tl.tensor, width: tl.constexpr) -> None:
    narrow, wide, real = _addresses(count, width)
    values, gates = _halves(halves + wide, real, width)
    tl.store(output + narrow, values * gates * _normal_share(gates), real)


@triton.jit
def _backward(
    gradient: tl.tensor, halves: tl.tensor, of_halves: tl.tensor, count: tl.tensor, width: tl.constexpr
) -> None:
    narrow, wide, real = _addresses(count, width)
    values, gates = _halves(halves + wide, real, width)
    dy, share = tl.load(gradient + narrow, real).to(tl.float32), _normal_share(gates)
    density = tl.exp(-gates * gates / 2) * 0.3989422804014327  # over the root of two pi
    tl.store(of_halves + wide, dy * gates * share, real)
    tl.store(of_halves + wide + width, dy * values * (share + gates * density), real)


@triton.jit
def _addresses(count: tl.tensor, width: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's places in the output, those of the first half that it is made from, and which exist."""
    narrow = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    return narrow, narrow + narrow // width * width, narrow < count


@triton.jit
def _halves(first: tl.tensor, real: tl.tensor, width: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(first, real).to(tl.float32), tl.load(first + width, real).to(tl.float32)


@triton.jit
def _normal_share(x: tl.tensor) -> tl.tensor:
    return (1 + tl.erf(x * 0.5**0.5)) / 2
