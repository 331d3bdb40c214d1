"""A UNet's group norm on pictures whose channels come last, with the shift before it and the SiLU after it.

Convolutions and attention both want that order. torch's norm has only the other, so each would have to be copied.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

ROWS, COLUMNS = tl.constexpr(128), tl.constexpr(64)
"""The pixels and the channels that one program takes."""


def group_norm(norm: nn.GroupNorm, pictures: Tensor, shift: Tensor | None = None, *, silu: bool = False) -> Tensor:
    """`norm(pictures + shift[:, :, None, None])`, and with `silu` its SiLU."""
    pixels = pictures.permute(0, 2, 3, 1).contiguous()
    shift = pictures.new_zeros(pictures.shape[:2]) if shift is None else shift  # or every kernel would compile twice
    return _GroupNorm.apply(pixels, shift, norm.weight, norm.bias, norm.num_groups, norm.eps, silu).permute(0, 3, 1, 2)


class _GroupNorm(torch.autograd.Function):
    """Each direction takes two passes, of which the first adds up. It has no atomics, so its order never varies."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, groups: int, epsilon: float, silu: bool
    ) -> Tensor:
        moments = _by_group(_added_up(_moments, x, shift), groups)
        ctx.save_for_backward(x, shift, moments, weight, bias)
        ctx.options, output = (groups, epsilon, silu), torch.empty_like(x)
        _launch(_forward, x, shift, moments, weight, bias, *ctx.options, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, shift, moments, weight, bias = ctx.saved_tensors
        inputs, of_x = (x, shift, moments, weight, bias, *ctx.options, gradient.contiguous()), torch.empty_like(x)
        sums = _added_up(_gradient_sums, *inputs).sum(1, keepdim=True)
        _launch(_backward, *inputs, _by_group(sums * weight, moments.shape[-1]), of_x)
        of_shift = of_x.sum((1, 2)) if ctx.needs_input_grad[1] else None
        of_bias, of_weight = sums.sum((0, 1)).to(weight.dtype) if ctx.needs_input_grad[2] else (None, None)
        return of_x, of_shift, of_weight, of_bias, None, None, None


def _added_up(kernel: Any, x: Tensor, *others: Any) -> Tensor:
    """The kernel's two sums, as (batch, tiles of pixels, 2, channels)."""
    batch, height, width, channels = x.shape
    sums = x.new_empty(batch, -(-height * width // ROWS.value), 2, channels, dtype=torch.float32)
    _launch(kernel, x, *others, sums)
    return sums


def _by_group(sums: Tensor, groups: int) -> Tensor:
    return sums.unflatten(-1, (groups, -1)).sum((1, 4))


def _launch(kernel: Any, x: Tensor, *others: Any) -> None:
    batch, height, width, channels = x.shape
    grid = -(-channels // COLUMNS.value), -(-height * width // ROWS.value), batch
    kernel[grid](x, *others, height * width, channels, num_warps=8)


@triton.jit
def _moments(x: tl.tensor, shift: tl.tensor, sums: tl.tensor, pixels: tl.tensor, channels: tl.tensor) -> None:
    values = _shifted(x, shift, pixels, channels)
    _store_sums(sums, values, values * values, channels)


@triton.jit
def _forward(
    x: tl.tensor,
    shift: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    groups: tl.constexpr,
    epsilon: tl.constexpr,
    silu: tl.constexpr,
    output: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
) -> None:
    normed, _ = _normed(x, shift, moments, groups, epsilon, pixels, channels)
    y = normed * _of_channels(weight, channels) + _of_channels(bias, channels)
    if silu:
        y *= tl.sigmoid(y)
    places, real = _tile(pixels, channels)
    tl.store(output + places, y, real)


@triton.jit
def _gradient_sums(
    x: tl.tensor,
    shift: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    groups: tl.constexpr,
    epsilon: tl.constexpr,
    silu: tl.constexpr,
    gradient: tl.tensor,
    sums: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
) -> None:
    normed, _ = _normed(x, shift, moments, groups, epsilon, pixels, channels)
    dy = _before_silu(gradient, normed, weight, bias, silu, pixels, channels)
    _store_sums(sums, dy, dy * normed, channels)


@triton.jit
def _backward(
    x: tl.tensor,
    shift: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    groups: tl.constexpr,
    epsilon: tl.constexpr,
    silu: tl.constexpr,
    gradient: tl.tensor,
    sums: tl.tensor,
    of_x: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
) -> None:
    normed, scale = _normed(x, shift, moments, groups, epsilon, pixels, channels)
    dy = _before_silu(gradient, normed, weight, bias, silu, pixels, channels)
    along_ones, along_normed = _means(sums, groups, pixels, channels)
    places, real = _tile(pixels, channels)
    tl.store(of_x + places, scale * (dy * _of_channels(weight, channels) - along_ones - normed * along_normed), real)


@triton.jit
def _columns() -> tl.tensor:
    return tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _tile(pixels: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's places, and which of them exist."""
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(2).to(tl.int64) * pixels * channels
    return start + (rows * channels + _columns()), (rows < pixels) & (_columns() < channels)


@triton.jit
def _of_channels(table: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(table + _columns(), _columns() < channels, 0).to(tl.float32)


@triton.jit
def _shifted(x: tl.tensor, shift: tl.tensor, pixels: tl.tensor, channels: tl.tensor) -> tl.tensor:
    places, real = _tile(pixels, channels)
    values = tl.load(x + places, real, 0).to(tl.float32)
    return tl.where(real, values + _of_channels(shift + tl.program_id(2) * channels, channels), 0)


@triton.jit
def _store_sums(sums: tl.tensor, first: tl.tensor, second: tl.tensor, channels: tl.tensor) -> None:
    places = sums + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 2 * channels + _columns()
    tl.store(places, tl.sum(first, 0, keep_dims=True), _columns() < channels)
    tl.store(places + channels, tl.sum(second, 0, keep_dims=True), _columns() < channels)


@triton.jit
def _means(sums: tl.tensor, groups: tl.constexpr, pixels: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, ...]:
    """For each channel, the two sums of its group over the number of values in it."""
    width = channels // groups
    places = sums + tl.program_id(2) * 2 * groups + tl.minimum(_columns() // width, groups - 1)
    return tl.load(places) / (pixels * width), tl.load(places + groups) / (pixels * width)


@triton.jit
def _normed(
    x: tl.tensor,
    shift: tl.tensor,
    moments: tl.tensor,
    groups: tl.constexpr,
    epsilon: tl.constexpr,
    pixels: tl.tensor,
    channels: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The tile with no mean and a variance of one, and what it was multiplied by."""
    mean, square = _means(moments, groups, pixels, channels)
    scale = tl.rsqrt(tl.maximum(square - mean * mean, 0) + epsilon)
    return (_shifted(x, shift, pixels, channels) - mean) * scale, scale


@triton.jit
def _before_silu(
    gradient: tl.tensor,
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    silu: tl.constexpr,
    pixels: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    places, real = _tile(pixels, channels)
    dy = tl.load(gradient + places, real, 0).to(tl.float32)
    if silu:
        y = normed * _of_channels(weight, channels) + _of_channels(bias, channels)
        dy *= tl.sigmoid(y) * (1 + y * (1 - tl.sigmoid(y)))
    return dy
