"""Krea 2's gated attention, in which several queries share a key, and the feed-forward layers that its LoRA adapts."""

from types import MethodType
from typing import Any

from diffusers.models.transformers.transformer_krea2 import Krea2Attention
from torch import Tensor
from torch.nn.functional import silu

from ..fused.attention import Angles, attend, heads, set_processors
from ..fused.projections import project


def fuse(denoiser: Any) -> None:
    set_processors(denoiser.transformer_blocks, Krea2Attention, _Processor())
    for block in denoiser.transformer_blocks:
        block.ff.forward = MethodType(_fed_forward, block.ff)


def _fed_forward(ff: Any, tokens: Tensor) -> Tensor:
    (gate,), (up,) = project(tokens, [ff.gate]), project(tokens, [ff.up])
    return project(silu(gate) * up, [ff.down])[0]


class _Processor:
    def __call__(
        self, attn: Any, hidden_states: Tensor, attention_mask: Tensor | None, image_rotary_emb: Angles
    ) -> Tensor:
        *projected, gate = project(hidden_states, [attn.to_q, attn.to_k, attn.to_v, attn.to_gate])
        gains = [1 + norm.weight.float() for norm in (attn.norm_q, attn.norm_k)]
        query, *shared = heads(projected, gains, image_rotary_emb, attn.norm_q.eps)
        key, value = (each.repeat_interleave(attn.num_heads // attn.num_kv_heads, dim=2) for each in shared)
        return project(attend(query, key, value, attention_mask) * gate.sigmoid(), [attn.to_out[0]])[0]
