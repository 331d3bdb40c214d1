"""Matrix products with frozen weights in 8-bit floats, which Ada and later GPUs do at twice the rate of bf16.

Each token and each output channel has a scale of its own, so one outlier costs the others no precision. The scales are
applied outside the product, where the compiler folds them into whatever follows.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
TILE = 16
"""What the kernels need both sides of a weight to divide by."""


def use_fp8_products(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if type(module) is nn.Linear and not module.weight.requires_grad:
            module.__class__ = Fp8Linear


class Fp8Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """Previews stay in full precision, and so do layers that see one vector a picture and have nothing to gain."""
        if not torch.is_grad_enabled() or input.ndim < 3 or self.in_features % TILE or self.out_features % TILE:
            return super().forward(input)
        output = _Product.apply(input.flatten(0, -2), self.weight).unflatten(0, input.shape[:-1])
        return output if self.bias is None else output + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        channel_scales = _scales(weight)
        ctx.save_for_backward(weight, channel_scales)
        return (_multiply(tokens, (weight / channel_scales).to(FP8)) * channel_scales.T).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weight, channel_scales = ctx.saved_tensors
        transposed = (weight.T / channel_scales.T).to(FP8, memory_format=torch.contiguous_format)
        return _multiply(gradient * channel_scales.T, transposed).to(weight.dtype), None


def _multiply(rows: Tensor, codes: Tensor) -> Tensor:
    """`rows @ codes.T`, in fp32."""
    scales, one = _scales(rows), rows.new_ones((), dtype=torch.float32)
    rows = (rows / scales).to(FP8, memory_format=torch.contiguous_format)
    return torch._scaled_mm(rows, codes.T, one, one, out_dtype=torch.bfloat16) * scales


def _scales(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / LARGEST
