"""Several adapted layers that read the same tokens, as attention's query, key and value do.

A LoRA's products are all memory traffic. Taken together, these layers read their input once for all their A matrices,
and each product is added to the one before as it is written, with no pass of its own. The LoRA's comes first, so that
the frozen weight's arithmetic hides the reading of it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as Adapted
from torch import Tensor, nn

from .products import sum_of_products

ADAPTER = "default"
ALIGNMENT = 8
"""cuBLAS's fast kernels need rows of a multiple of this. At other ranks the narrow matrices are stored by columns."""


def project(tokens: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """`[layer(tokens) for layer in layers]`."""
    if not all(map(_is_plain_lora, layers)):
        return [layer(tokens) for layer in layers]
    down = _stacked([layer.lora_A[ADAPTER].weight for layer in layers])
    ups = [_scaled(layer.lora_B[ADAPTER].weight, layer.scaling[ADAPTER]) for layer in layers]
    bases = [layer.base_layer for layer in layers]
    if all(type(base) is nn.Linear for base in bases):
        return _products(tokens, down, *ups, *(base.weight for base in bases), *(base.bias for base in bases))
    lows = F.linear(tokens, down).split([up.shape[1] for up in ups], dim=-1)
    return [base(tokens) + F.linear(low, up) for base, low, up in zip(bases, lows, ups, strict=True)]


def project_in_parts(tokens: Tensor, layer: Any, widths: list[int]) -> Sequence[Tensor]:
    """`layer(tokens).split(widths, dim=-1)`. Under a LoRA the parts are never side by side, nor their gradients."""
    if not (_is_plain_lora(layer) and type(layer.base_layer) is nn.Linear and layer.base_layer.bias is None):
        return layer(tokens).split(widths, dim=-1)
    down = layer.lora_A[ADAPTER].weight.repeat(len(widths), 1)
    ups = _scaled(layer.lora_B[ADAPTER].weight, layer.scaling[ADAPTER]).split(widths)
    return _products(tokens, down, *ups, *layer.base_layer.weight.split(widths), *[None] * len(widths))


def _products(tokens: Tensor, *matrices: Tensor | None) -> list[Tensor]:
    return [each.unflatten(0, tokens.shape[:-1]) for each in _Projections.apply(tokens.flatten(0, -2), *matrices)]


def _scaled(weight: Tensor, scale: float) -> Tensor:
    return weight if scale == 1 else weight * scale


def _is_plain_lora(layer: nn.Module) -> bool:
    if not isinstance(layer, Adapted) or layer.lora_A.keys() != {ADAPTER}:
        return False
    return type(layer.lora_dropout[ADAPTER]) is nn.Identity and not layer.lora_variant and not layer.lora_bias[ADAPTER]


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, down: Tensor, *layers: Tensor) -> tuple[Tensor, ...]:
        """`layers` are all the B matrices, then the frozen weights, then their biases."""
        count = len(layers) // 3
        ups, weights, biases = layers[:count], layers[count : 2 * count], layers[2 * count :]
        ranks = [up.shape[1] for up in ups]
        ctx.by_columns = any(rank % ALIGNMENT for rank in ranks)
        ups = tuple(up.T.contiguous().T for up in ups) if ctx.by_columns else ups
        lows = _side_by_side([tokens], [down.T], ctx.by_columns).split(ranks, dim=1)
        ctx.save_for_backward(tokens, down, *ups, *weights, *lows)
        parts = zip(weights, biases, lows, ups, strict=True)
        return tuple(sum_of_products([low, tokens], [up.T, weight.T], bias) for weight, bias, low, up in parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        count, (tokens, down, *saved) = len(gradients), ctx.saved_tensors
        ups, weights, lows = saved[:count], saved[count : 2 * count], saved[2 * count :]
        of_lows = _side_by_side(gradients, ups, ctx.by_columns)
        of_ups = [_side_by_side([each.T], [low], ctx.by_columns) for each, low in zip(gradients, lows, strict=True)]
        of_tokens = sum_of_products([of_lows, *gradients], [down, *weights], None) if ctx.needs_input_grad[0] else None
        return of_tokens, of_lows.T @ tokens, *of_ups, *[None] * (2 * count)


def _side_by_side(lefts: Sequence[Tensor], rights: Sequence[Tensor], by_columns: bool) -> Tensor:
    """The product of each pair, as one matrix."""
    pairs = zip(lefts, rights, strict=True)
    if by_columns:
        return _stacked([right.T @ left.T for left, right in pairs]).T
    return _stacked([left @ right for left, right in pairs], dim=1)


def _stacked(matrices: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(matrices, dim) if len(matrices) > 1 else matrices[0]  # torch would copy a lone one
