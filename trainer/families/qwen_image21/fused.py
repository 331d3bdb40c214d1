"""Qwen-Image 2.1's attention: a token of the prompt sees those before it, and the picture sees everything."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21AttnProcessor
from torch import Tensor

from ..fused.attention import angles_of, attend, own_heads, set_processors_of_pairs
from ..fused.projections import project


def fuse(denoiser: Any) -> None:
    set_processors_of_pairs(denoiser.transformer_blocks, "attn", _Processor())


class _Processor(QwenImage21AttnProcessor):
    def __call__(self, attn: Any, hidden_states: Tensor, rotary_emb: Tensor, **layout: Any) -> Tensor:
        """Padded prompts, references and cached keys are left to diffusers."""
        segments = layout["segments"] or []
        if len(segments) != 1 or layout["key_valid"] is not None or layout["layer_cache"] is not None:
            return super().__call__(attn, hidden_states, rotary_emb=torch.view_as_complex(rotary_emb), **layout)
        ((_, length, is_text),) = segments
        query, key, value = own_heads(attn, hidden_states, angles_of(rotary_emb))
        prompt = attend(query[:, :length], key[:, :length], value[:, :length], causal=is_text)
        return project(torch.cat([prompt, attend(query[:, length:], key, value)], dim=1), [attn.to_out[0]])[0]
