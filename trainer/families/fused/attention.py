"""Attention whose queries and keys have an RMS norm and a rotary embedding, over one stream of tokens or over two."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .projections import project
from .rotary import norm_and_rotate

Angles = tuple[Tensor, Tensor]
"""Cosines and sines, (tokens, width) or (batch, tokens, width). Each stands twice, for a pair of columns."""
Heads = tuple[Tensor, Tensor, Tensor]
"""Query, key and value, each (batch, tokens, heads, width)."""


def set_processors(blocks: nn.Module, kind: type[Any], processor: object) -> None:
    """On every layer of that kind, but for heads with no norm or whose width is no power of two."""
    for layer in blocks.modules():
        if isinstance(layer, kind) and _fits(layer):
            layer.set_processor(processor)


def set_processors_of_pairs(blocks: Iterable[nn.Module], attention: str, processor: object) -> None:
    """The same on each block's layer of that name, which then gets its complex angles as pairs of reals.

    The compiler has no kernels for complex numbers, so they are converted before the block is entered.
    """
    for block in blocks:
        if _fits(layer := getattr(block, attention)):
            layer.set_processor(processor)
            block.register_forward_pre_hook(lambda _, *inputs: tree_map_only(Tensor, _pairs, inputs), with_kwargs=True)


def _fits(attn: Any) -> bool:
    return attn.norm_q is not None and len(attn.norm_q.weight).bit_count() == 1


def _pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def angles_of(pairs: Tensor) -> Angles:
    cos, sin = pairs.repeat_interleave(2, dim=-2).unbind(-1)
    return cos, sin


def heads(projected: Sequence[Tensor], gains: Sequence[Tensor], angles: Angles, epsilon: float) -> Heads:
    """Query and key are normalised, each with its `gains`, and rotated."""
    query, key, value = (each.unflatten(-1, (-1, gains[0].shape[-1])) for each in projected)
    return norm_and_rotate(query, gains[0], *angles, epsilon), norm_and_rotate(key, gains[1], *angles, epsilon), value


def own_heads(attn: Any, tokens: Tensor, angles: Angles) -> Heads:
    """The same, of a layer with one stream."""
    projected = project(tokens, [attn.to_q, attn.to_k, attn.to_v])
    return heads(projected, [attn.norm_q.weight, attn.norm_k.weight], angles, attn.norm_q.eps)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    """Returns (batch, tokens, heads · width)."""
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal).transpose(1, 2).flatten(2)


def attend_jointly(
    attn: Any, picture: Tensor, text: Tensor, mask: Tensor | None, angles: Angles
) -> tuple[Tensor, Tensor]:
    """Each stream has layers of its own. In `mask` and `angles` the text comes first, and in the result the picture."""
    of_picture = _stream(picture, [attn.to_q, attn.to_k, attn.to_v], [attn.norm_q, attn.norm_k])
    of_text = _stream(text, [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj], [attn.norm_added_q, attn.norm_added_k])
    *projected, query_gains, key_gains = (torch.cat(parts, dim=-2) for parts in zip(of_text, of_picture, strict=True))
    output = attend(*heads(projected, [query_gains, key_gains], angles, attn.norm_q.eps), mask=mask)
    text, picture = output.split([text.shape[1], picture.shape[1]], dim=1)
    return project(picture.contiguous(), [attn.to_out[0]])[0], project(text.contiguous(), [attn.to_add_out])[0]


def _stream(tokens: Tensor, layers: Sequence[nn.Module], norms: Sequence[Any]) -> list[Tensor]:
    """Query, key and value, and then the gains of the first two for each token."""
    return project(tokens, layers) + [norm.weight.expand(tokens.shape[1], -1) for norm in norms]


class Processor:
    """For the layers that diffusers calls with these arguments, whether or not they have a second stream."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: Tensor | None,
        image_rotary_emb: Angles,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if encoder_hidden_states is None:
            return attend(*own_heads(attn, hidden_states, image_rotary_emb), mask=attention_mask)
        return attend_jointly(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
