"""FLUX.3's attention."""

from typing import Any

from diffusers.models.transformers.transformer_flux3 import Flux3Attention
from torch import Tensor, nn

from ..fused.attention import Angles, attend, own_heads, set_processors
from ..fused.projections import project


def fuse(denoiser: nn.Module) -> None:
    set_processors(denoiser, Flux3Attention, _Processor())


class _Processor:
    def __call__(self, attn: Any, hidden_states: Tensor, attention_mask: None, image_rotary_emb: Angles) -> Tensor:
        return project(attend(*own_heads(attn, hidden_states, image_rotary_emb)), [attn.to_out[0]])[0]
