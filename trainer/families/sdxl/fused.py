"""SDXL's layers with few passes over the pixels, whose channels come last throughout. They need Triton."""

from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor, nn

from ..fused.attention import attend
from ..fused.geglu import geglu
from ..fused.group_norm import group_norm
from ..fused.layer_norm import add_and_norm
from ..fused.projections import project
from .spec import SPEC


def fuse(denoiser: Any) -> None:
    if SPEC.keeps_stock_layers(denoiser.config):
        return
    forwards: dict[type, Any] = {
        ResnetBlock2D: _resnet,
        Transformer2DModel: _transformer,
        BasicTransformerBlock: _block,
        GEGLU: _geglu,
    }
    for layer in denoiser.modules():
        if forward := forwards.get(type(layer)):
            layer.forward = MethodType(forward, layer)
        elif type(layer) is Attention:
            layer.set_processor(_Processor())
    denoiser.conv_in.register_forward_hook(lambda *call: call[-1].contiguous(memory_format=torch.channels_last))
    denoiser.conv_norm_out.forward = partial(group_norm, denoiser.conv_norm_out, silu=True)
    denoiser.conv_act = nn.Identity()


def _resnet(block: Any, pictures: Tensor, temb: Tensor) -> Tensor:
    inner, bias = _but_for_bias(block.conv1, group_norm(block.norm1, pictures, silu=True))
    inner = block.dropout(group_norm(block.norm2, inner, block.time_emb_proj(F.silu(temb)) + bias, silu=True))
    shortcut = block.conv_shortcut
    if type(shortcut) is not nn.Conv2d:
        return block.conv2(inner) + (pictures if shortcut is None else shortcut(pictures))
    inner, bias = _but_for_bias(block.conv2, inner)
    return inner + F.linear(pictures.movedim(1, -1), shortcut.weight.flatten(1), shortcut.bias + bias).movedim(-1, 1)


def _but_for_bias(conv: Any, pictures: Tensor) -> tuple[Tensor, Any]:
    """The convolution, and what is still to be added to its channels. torch would take a slow pass for that alone."""
    if type(conv) is not nn.Conv2d:
        return conv(pictures), 0
    return F.conv2d(pictures, conv.weight, padding=conv.padding), conv.bias


def _transformer(model: Any, pictures: Tensor, encoder_hidden_states: Tensor, **_: Any) -> tuple[Tensor]:
    """SDXL's pipelines have no masks."""
    (tokens,) = project(group_norm(model.norm, pictures).flatten(2).mT, [model.proj_in])
    for block in model.transformer_blocks:
        tokens = block(tokens, encoder_hidden_states=encoder_hidden_states)
    (tokens,) = project(tokens, [model.proj_out])
    return (tokens.mT.unflatten(2, pictures.shape[2:]) + pictures,)


def _block(block: Any, tokens: Tensor, encoder_hidden_states: Tensor) -> Tensor:
    tokens, normed = add_and_norm(block.norm1, tokens)
    attended = block.attn1(normed, encoder_hidden_states if block.only_cross_attention else None)
    tokens, normed = add_and_norm(block.norm2, tokens, attended)
    tokens, normed = add_and_norm(block.norm3, tokens, block.attn2(normed, encoder_hidden_states))
    return tokens + block.ff(normed)


def _geglu(layer: Any, tokens: Tensor) -> Tensor:
    return geglu(*project(tokens, [layer.proj]))


class _Processor:
    def __call__(self, attn: Any, tokens: Tensor, encoder_hidden_states: Tensor | None, attention_mask: None) -> Tensor:
        if encoder_hidden_states is None:
            projected = project(tokens, [attn.to_q, attn.to_k, attn.to_v])
        else:
            projected = project(tokens, [attn.to_q]) + project(encoder_hidden_states, [attn.to_k, attn.to_v])
        query, key, value = (each.unflatten(-1, (attn.heads, -1)) for each in projected)
        return attn.to_out[1](*project(attend(query, key, value), [attn.to_out[0]]))
