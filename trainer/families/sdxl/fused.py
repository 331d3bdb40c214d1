"""SDXL's layers with few passes over the pixels, whose channels come last throughout. They need Triton."""

from types import MethodType
from typing import Any

import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor

from ..fused.attention import attend
from ..fused.geglu import geglu
from ..fused.group_norm import group_norm
from ..fused.projections import project
from .spec import SPEC


def fuse(denoiser: Any) -> None:
    if SPEC.keeps_stock_layers(denoiser.config):
        return
    forwards: dict[type, Any] = {ResnetBlock2D: _resnet, Transformer2DModel: _transformer, GEGLU: _geglu}
    for layer in denoiser.modules():
        if forward := forwards.get(type(layer)):
            layer.forward = MethodType(forward, layer)
        elif type(layer) is Attention:
            layer.set_processor(_Processor())
    denoiser.conv_norm_out.forward = MethodType(group_norm, denoiser.conv_norm_out)


def _resnet(block: Any, pictures: Tensor, temb: Tensor) -> Tensor:
    inner = block.conv1(group_norm(block.norm1, pictures, silu=True))
    inner = group_norm(block.norm2, inner, block.time_emb_proj(F.silu(temb)), silu=True)
    shortcut = pictures if block.conv_shortcut is None else block.conv_shortcut(pictures)
    return block.conv2(block.dropout(inner)) + shortcut


def _transformer(model: Any, pictures: Tensor, encoder_hidden_states: Tensor, **_: Any) -> tuple[Tensor]:
    """SDXL's pipelines have no masks."""
    (tokens,) = project(group_norm(model.norm, pictures).flatten(2).mT, [model.proj_in])
    for block in model.transformer_blocks:
        tokens = block(tokens, encoder_hidden_states=encoder_hidden_states)
    (tokens,) = project(tokens, [model.proj_out])
    return (tokens.mT.unflatten(2, pictures.shape[2:]) + pictures,)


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
