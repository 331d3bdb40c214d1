"""FLUX.1's blocks with so few passes over the tokens that the compiler has little left to gain. They need Triton."""

import math
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_flux as stock
from torch import Tensor, nn

from ..fused.attention import Processor, set_processors
from ..fused.projections import project

LARGEST_FP16 = torch.finfo(torch.float16).max
GELU_SLOPE, GELU_CUBE = math.sqrt(8 / math.pi), 0.044715


def fuse(denoiser: nn.Module) -> None:
    set_processors(denoiser, stock.FluxAttention, Processor())
    layer: Any
    for layer in denoiser.modules():
        if isinstance(layer, stock.FluxTransformerBlock):
            layer.forward = MethodType(_double_block, layer)
        elif isinstance(layer, stock.FluxSingleTransformerBlock):
            layer.forward = MethodType(_single_block, layer)


def _double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor],
    joint_attention_kwargs: None,
) -> tuple[Tensor, Tensor]:
    picture, text = hidden_states, encoder_hidden_states
    for_picture, for_text = _modulation(block.norm1, temb, 6), _modulation(block.norm1_context, temb, 6)
    to_picture, to_text = block.attn(
        _modulated(block.norm1.norm, picture, *for_picture[:2]),
        _modulated(block.norm1_context.norm, text, *for_text[:2]),
        image_rotary_emb=image_rotary_emb,
    )
    picture = _fed_forward(block.norm2, block.ff, picture.addcmul(for_picture[2], to_picture), *for_picture[3:])
    text = _fed_forward(block.norm2_context, block.ff_context, text.addcmul(for_text[2], to_text), *for_text[3:])
    return _in_range(text), picture


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor],
    joint_attention_kwargs: None,
) -> tuple[Tensor, ...]:
    tokens = torch.cat([encoder_hidden_states, hidden_states], dim=1)
    shift, scale, gate = _modulation(block.norm, temb, 3)
    normed = _modulated(block.norm.norm, tokens, shift, scale)
    attended = block.attn(normed, image_rotary_emb=image_rotary_emb)
    expanded = _activated(block.proj_mlp, normed)
    tokens = _in_range(tokens.addcmul(gate, _of_both(block.proj_out, attended, expanded)))
    return tokens.split_with_sizes([encoder_hidden_states.shape[1], hidden_states.shape[1]], dim=1)


def _modulation(adaptive_norm: Any, temb: Tensor, count: int) -> tuple[Tensor, ...]:
    """A shift, a scale and a gate for each branch of a block."""
    return adaptive_norm.linear(F.silu(temb))[:, None].chunk(count, dim=-1)


def _modulated(norm: Any, tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """A lone sample's modulation can be the norm's own weight and bias, which take no pass of their own."""
    if len(tokens) == 1:
        return F.layer_norm(tokens, norm.normalized_shape, 1 + scale.flatten(), shift.flatten(), norm.eps)
    return shift.addcmul(norm(tokens), 1 + scale)


def _fed_forward(norm: Any, ff: Any, tokens: Tensor, shift: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
    expanded = _activated(ff.net[0].proj, _modulated(norm, tokens, shift, scale))
    return tokens.addcmul(gate, *project(expanded, [ff.net[2]]))


def _activated(layer: nn.Module, tokens: Tensor) -> Tensor:
    """With no gradient to keep the product for, cuBLAS applies the GELU as it writes it."""
    if type(layer) is nn.Linear and tokens.is_cuda and not torch.is_grad_enabled():
        rows = torch._addmm_activation(layer.bias, tokens.flatten(0, 1), layer.weight.T, use_gelu=True)
        return rows.unflatten(0, tokens.shape[:2])
    return _gelu(*project(tokens, [layer]))


def _gelu(x: Tensor) -> Tensor:
    """The approximation by a tanh. A compiled kernel is faster with the same function written as a sigmoid."""
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    exact = x.float()
    return (exact * torch.sigmoid(GELU_SLOPE * exact * (1 + GELU_CUBE * exact * exact))).to(x.dtype)


def _of_both(layer: Any, left: Tensor, right: Tensor) -> Tensor:
    """`layer` of the two side by side. A frozen one multiplies each by its own columns, which saves the copy."""
    if type(layer) is not nn.Linear or layer.weight.requires_grad:
        return project(torch.cat([left, right], dim=-1), [layer])[0]
    for_left, for_right = layer.weight.split([left.shape[-1], right.shape[-1]], dim=1)
    total = F.linear(left.flatten(0, 1), for_left, layer.bias).addmm_(right.flatten(0, 1), for_right.T)
    return total.unflatten(0, left.shape[:2])


def _in_range(tokens: Tensor) -> Tensor:
    return tokens.clamp(-LARGEST_FP16, LARGEST_FP16) if tokens.dtype == torch.float16 else tokens
