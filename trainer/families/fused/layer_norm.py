"""A residual connection and the layer norm after it, as one pass over the tokens in each direction."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn


def add_and_norm(norm: nn.LayerNorm, tokens: Tensor, branch: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`tokens + branch`, and its norm. Even with no branch, the gradients of the two are then added in that pass."""
    if norm.weight.requires_grad or torch.compiler.is_compiling():  # the compiler writes such a kernel itself
        total = tokens if branch is None else tokens + branch
        return total, norm(total)
    branch = None if branch is None else branch.contiguous()
    return _AddAndNorm.apply(tokens.contiguous(), branch, norm.weight, norm.bias, norm.eps)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        if branch is None:
            total, normed = tokens.view_as(tokens), F.layer_norm(tokens, weight.shape, weight, bias, epsilon)
        else:
            total, normed = torch.empty_like(tokens), torch.empty_like(tokens)
            _launch(_forward, tokens, branch, weight, bias, epsilon, total, normed)
        ctx.save_for_backward(total, weight)
        ctx.epsilon = epsilon
        return total, normed

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        of_both = torch.empty_like(total)
        _launch(_backward, total, weight, ctx.epsilon, of_total.contiguous(), of_normed.contiguous(), of_both)
        return of_both, of_both if ctx.needs_input_grad[1] else None, None, None, None


def _launch(kernel: Any, tokens: Tensor, *others: Any) -> None:
    """One program for each token."""
    width = tokens.shape[-1]
    kernel[(tokens.numel() // width,)](tokens, *others, width, triton.next_power_of_2(width))


@triton.jit
def _forward(
    tokens: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.constexpr,
    total: tl.tensor,
    normed: tl.tensor,
    width: tl.tensor,
    columns: tl.constexpr,
) -> None:
    column, places, real = _addresses(width, columns)
    x = (_read(tokens + places, real) + _read(branch + places, real)).to(total.dtype.element_ty)
    tl.store(total + places, x, real)
    x, _ = _standardised(x.to(tl.float32), real, width, epsilon)
    tl.store(normed + places, x * _read(weight + column, real) + _read(bias + column, real), real)


@triton.jit
def _backward(
    total: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.constexpr,
    of_total: tl.tensor,
    of_normed: tl.tensor,
    of_both: tl.tensor,
    width: tl.tensor,
    columns: tl.constexpr,
) -> None:
    column, places, real = _addresses(width, columns)
    passed_on, dy = _read(of_total + places, real), _read(of_normed + places, real) * _read(weight + column, real)
    x, scale = _standardised(_read(total + places, real), real, width, epsilon)
    tl.store(of_both + places, passed_on + scale * (dy - (tl.sum(dy) + x * tl.sum(dy * x)) / width), real)


@triton.jit
def _addresses(width: tl.tensor, columns: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's columns, their places among all tokens, and which of them exist."""
    column = tl.arange(0, columns)
    return column, tl.program_id(0).to(tl.int64) * width + column, column < width


@triton.jit
def _read(places: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(places, real, 0).to(tl.float32)


@triton.jit
def _standardised(x: tl.tensor, real: tl.tensor, width: tl.tensor, epsilon: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The token with no mean and a variance of one, and what it was multiplied by."""
    centred = tl.where(real, x - tl.sum(x) / width, 0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    return centred * scale, scale
