"""FLUX.1's blocks with so few passes over the tokens that the compiler has little left to gain. They need Triton."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_flux as stock
from torch import Tensor, nn

from .projections import project
from .rotary import norm_and_rotate

LARGEST_FP16 = torch.finfo(torch.float16).max


def fuse_flux(denoiser: nn.Module) -> None:
    """Heads whose width is no power of two stay as they are."""
    layer: Any
    for layer in denoiser.modules():
        if isinstance(layer, stock.FluxAttention) and layer.head_dim.bit_count() == 1:
            layer.set_processor(_Processor())
        elif isinstance(layer, stock.FluxTransformerBlock):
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
    return F.gelu(project(tokens, [layer])[0], approximate="tanh")


def _of_both(layer: Any, left: Tensor, right: Tensor) -> Tensor:
    """`layer` of the two side by side. A frozen one multiplies each by its own columns, which saves the copy."""
    if type(layer) is not nn.Linear or layer.weight.requires_grad:
        return project(torch.cat([left, right], dim=-1), [layer])[0]
    for_left, for_right = layer.weight.split([left.shape[-1], right.shape[-1]], dim=1)
    total = F.linear(left.flatten(0, 1), for_left, layer.bias).addmm_(right.flatten(0, 1), for_right.T)
    return total.unflatten(0, left.shape[:2])


def _in_range(tokens: Tensor) -> Tensor:
    return tokens.clamp(-LARGEST_FP16, LARGEST_FP16) if tokens.dtype == torch.float16 else tokens


class _Processor:
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: None,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> Tensor | tuple[Tensor, Tensor]:
        picture, text = hidden_states, encoder_hidden_states  # a single block has both in the first
        streams = [_heads(picture, [attn.to_q, attn.to_k, attn.to_v], [attn.norm_q, attn.norm_k])]
        if text is not None:
            layers = [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj]
            streams.insert(0, _heads(text, layers, [attn.norm_added_q, attn.norm_added_k]))
        query, key, value, query_gains, key_gains = (_joined(parts) for parts in zip(*streams, strict=True))
        query = norm_and_rotate(query, query_gains[0], *image_rotary_emb, attn.norm_q.eps)
        key = norm_and_rotate(key, key_gains[0], *image_rotary_emb, attn.norm_k.eps)

        output = F.scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
        output = output.transpose(1, 2).flatten(2)
        if text is None:
            return output
        text, picture = output.split([text.shape[1], picture.shape[1]], dim=1)
        return project(picture.contiguous(), [attn.to_out[0]])[0], project(text.contiguous(), [attn.to_add_out])[0]


def _heads(tokens: Tensor, layers: Sequence[nn.Module], norms: Sequence[Any]) -> list[Tensor]:
    """Query, key and value, then the gains of the first two. Tokens lie along the second dimension of each."""
    gains = [norm.weight.expand(1, tokens.shape[1], -1) for norm in norms]
    return [each.unflatten(-1, (-1, gains[0].shape[-1])) for each in project(tokens, layers)] + gains


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
