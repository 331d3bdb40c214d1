"""The RMS norm and rotary embedding of queries and keys, as one pass over them in each direction.

The compiler takes several, and reads a token's angles again for each head.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def norm_and_rotate(heads: Tensor, gains: Tensor, cos: Tensor, sin: Tensor, epsilon: float) -> Tensor:
    """`heads` is (batch, tokens, heads, width). The other three are (tokens, width), or `gains` only (width,).

    Angles that differ between samples are (batch, tokens, width), and the batch is then taken as one long sample.
    """
    tables = [each.expand_as(cos).flatten(0, -2).contiguous() for each in (gains, cos, sin)]
    samples = heads.contiguous().view(-1, len(tables[0]), *heads.shape[2:])
    return _NormAndRotate.apply(samples, *tables, epsilon).view_as(heads)


class _NormAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, gains: Tensor, cos: Tensor, sin: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(heads, gains, cos, sin)
        ctx.epsilon, output = epsilon, torch.empty_like(heads)
        _launch(_forward, heads, gains, cos, sin, output, epsilon)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        heads, gains, cos, sin = ctx.saved_tensors
        of_heads, of_gains = torch.empty_like(heads), cos.new_empty(len(heads), *gains.shape)
        trained = ctx.needs_input_grad[1]
        _launch(_backward, heads, gains, cos, sin, gradient.contiguous(), of_heads, of_gains, trained, ctx.epsilon)
        return of_heads, of_gains.sum(0).to(gains.dtype) if trained else None, None, None, None


def _launch(kernel: Any, heads: Tensor, *others: Any) -> None:
    """One program for each token, with all its heads."""
    batch, tokens, count, width = heads.shape
    rows = 1 << (count - 1).bit_length()
    kernel[tokens, batch](heads, *others, count, rows, width, num_warps=8)


@triton.jit
def _forward(
    heads: tl.tensor,
    gains: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    epsilon: tl.constexpr,
    count: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
) -> None:
    token, places, real, _ = _addresses(count, rows, width)
    x = tl.load(heads + places, real, 0).to(tl.float32)
    x *= _inverse_rms(x, epsilon) * tl.load(gains + token)
    tl.store(output + places, x * tl.load(cos + token) + _quarter_turn(x) * tl.load(sin + token), real)


@triton.jit
def _backward(
    heads: tl.tensor,
    gains: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gradient: tl.tensor,
    of_heads: tl.tensor,
    of_gains: tl.tensor,
    gains_are_trained: tl.constexpr,
    epsilon: tl.constexpr,
    count: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
) -> None:
    token, places, real, row = _addresses(count, rows, width)
    x = tl.load(heads + places, real, 0).to(tl.float32)
    scale = _inverse_rms(x, epsilon)
    x *= scale
    dy = tl.load(gradient + places, real, 0).to(tl.float32)
    dy = dy * tl.load(cos + token) - _quarter_turn(dy * tl.load(sin + token))
    if gains_are_trained:
        tl.store(of_gains + row, tl.sum(dy * x, 0, keep_dims=True))
    dy *= tl.load(gains + token)
    tl.store(of_heads + places, scale * (dy - x * (tl.sum(dy * x, 1, keep_dims=True) / width)), real)


@triton.jit
def _addresses(count: tl.constexpr, rows: tl.constexpr, width: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's row in a table by token, its heads, which of those exist, and its row in a table by batch too."""
    index = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    head, column = tl.arange(0, rows)[:, None], tl.arange(0, width)[None, :]
    places = (index * count + head) * width + column
    return tl.program_id(0) * width + column, places, head < count, index * width + column


@triton.jit
def _inverse_rms(x: tl.tensor, epsilon: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / x.shape[1] + epsilon)


@triton.jit
def _quarter_turn(x: tl.tensor) -> tl.tensor:
    """Each pair of columns (a, b) becomes (-b, a)."""
    a, b = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return tl.join(-b, a).reshape(x.shape)
