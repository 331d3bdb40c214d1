"""FLUX.1's blocks with fewer passes over the tokens. They need Triton, so they go with compiling on a GPU."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxSingleTransformerBlock
from torch import Tensor, nn

from .projections import project
from .rotary import norm_and_rotate

LARGEST_FP16 = torch.finfo(torch.float16).max


def fuse_flux(denoiser: nn.Module) -> None:
    """Heads whose width is no power of two stay as they are."""
    layer: Any
    for layer in denoiser.modules():
        if isinstance(layer, FluxAttention) and layer.head_dim.bit_count() == 1:
            layer.set_processor(_Processor())
        if isinstance(layer, FluxSingleTransformerBlock) and _is_frozen(layer.proj_out):
            layer.forward = MethodType(_single_block, layer)


def _is_frozen(layer: Any) -> bool:
    return type(layer) is nn.Linear and not layer.weight.requires_grad


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor],
    joint_attention_kwargs: None,
) -> tuple[Tensor, Tensor]:
    """Multiplies each branch by its own columns of `proj_out`, rather than copying both into one tensor first."""
    tokens, length = torch.cat([encoder_hidden_states, hidden_states], dim=1), encoder_hidden_states.shape[1]
    normed, gate = block.norm(tokens, emb=temb)
    attended, expanded = block.attn(normed, image_rotary_emb=image_rotary_emb), block.act_mlp(block.proj_mlp(normed))
    left, right = block.proj_out.weight.split([attended.shape[-1], expanded.shape[-1]], dim=1)
    tokens = tokens + gate[:, None] * (F.linear(attended, left, block.proj_out.bias) + F.linear(expanded, right))
    if tokens.dtype == torch.float16:
        tokens = tokens.clamp(-LARGEST_FP16, LARGEST_FP16)
    return tokens[:, :length], tokens[:, length:]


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
        return attn.to_out[1](attn.to_out[0](picture.contiguous())), attn.to_add_out(text.contiguous())


def _heads(tokens: Tensor, layers: Sequence[nn.Module], norms: Sequence[Any]) -> list[Tensor]:
    """Query, key and value, then the gains of the first two. Tokens lie along the second dimension of each."""
    gains = [norm.weight.expand(1, tokens.shape[1], -1) for norm in norms]
    return [each.unflatten(-1, (-1, gains[0].shape[-1])) for each in project(tokens, layers)] + gains


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
