"""Matrix products with frozen weights in 8-bit floats, which Ada and later GPUs do at twice the rate of bf16.

Each token and each output channel has a scale of its own, so one outlier costs the others no precision. The scales are
applied outside the product, where the compiler folds them into whatever follows. The backward pass needs a weight's
codes in the other order, and the two copies take the room of the bf16 weight that they replace.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .quantised import FP8, LARGEST
from .state import Weights
from .units import Resident, logical_name

TILE = 16
"""What the kernels need both sides of a weight to divide by."""


class Fp8Linear(nn.Module):
    def __init__(self, name: str, layer: nn.Linear) -> None:
        super().__init__()
        self.name, self.bias, self.shape = name, layer.bias, layer.weight.shape

    def load(self, weights: Weights, device: torch.device, resident: Resident) -> None:
        if self.name not in resident:
            weight = weights.read(self.name, 0, self.shape.numel()).to(device).view(self.shape)
            codes = (weight / _scales(weight)).to(FP8)
            resident[self.name] = codes, codes.view(torch.uint8).T.contiguous().view(FP8), _scales(weight)[:, 0]
        self.codes, self.transposed, self.scales = resident[self.name]

    def forward(self, tokens: Tensor) -> Tensor:
        output = _Product.apply(tokens.flatten(0, -2), self.codes, self.transposed, self.scales)
        return output.unflatten(0, tokens.shape[:-1]) + (0 if self.bias is None else self.bias)


def use_fp8_products(component: str, model: nn.Module, block_of: Callable[[str], str]) -> list[Fp8Linear]:
    """Replace the blocks' frozen layers, but for those that modulate a norm: they see one vector and gain nothing."""
    layers = []
    for path, parent in list(model.named_modules()):
        for name, layer in parent.named_children():
            modulates = "Norm" in type(parent).__name__ or "modulation" in path
            if block_of(path) and _suits(layer) and not modulates:
                layers.append(Fp8Linear(logical_name(component, f"{path}.{name}.weight"), layer))
                parent.register_module(name, layers[-1])
    return layers


def _suits(layer: Any) -> bool:
    return type(layer) is nn.Linear and not (layer.weight.requires_grad or any(n % TILE for n in layer.weight.shape))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, codes: Tensor, transposed: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(transposed, scales)
        return (_multiply(tokens, codes) * scales).to(tokens.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        transposed, scales = ctx.saved_tensors
        return _multiply(gradient * scales, transposed).to(gradient.dtype), None, None, None


def _multiply(rows: Tensor, codes: Tensor) -> Tensor:
    """`rows @ codes.T`, in fp32. The fast accumulator's error is small beside that of the codes."""
    scales, one = _scales(rows), rows.new_ones((), dtype=torch.float32)
    rows = (rows * scales.reciprocal()).to(FP8, memory_format=torch.contiguous_format)
    return torch._scaled_mm(rows, codes.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True) * scales


def _scales(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / LARGEST
