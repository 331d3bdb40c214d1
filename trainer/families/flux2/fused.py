"""FLUX.2's attention. A single block's shares its first and its last layer with the feed-forward network."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_flux2 as stock
from torch import Tensor, nn

from ..fused.attention import Angles, Processor, attend, heads, set_processors
from ..fused.projections import project, project_in_parts


def fuse(denoiser: nn.Module) -> None:
    set_processors(denoiser, stock.Flux2Attention, Processor())
    set_processors(denoiser, stock.Flux2ParallelSelfAttention, _Parallel())


class _Parallel:
    def __call__(self, attn: Any, hidden_states: Tensor, attention_mask: None, image_rotary_emb: Angles) -> Tensor:
        widths = [attn.inner_dim] * 3 + [attn.mlp_hidden_dim * attn.mlp_mult_factor]
        *projected, expanded = project_in_parts(hidden_states, attn.to_qkv_mlp_proj, widths)
        gains = [attn.norm_q.weight, attn.norm_k.weight]
        attended = attend(*heads(projected, gains, image_rotary_emb, attn.norm_q.eps))
        return project(torch.cat([attended, attn.mlp_act_fn(expanded)], dim=-1), [attn.to_out])[0]
