"""Qwen-Image's attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fused.attention import angles_of, attend_jointly, set_processors_of_pairs


def fuse(denoiser: Any) -> None:
    set_processors_of_pairs(denoiser.transformer_blocks, "attn", _Processor())


class _Processor:
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        attention_mask: None,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        mask, (of_picture, of_text) = encoder_hidden_states_mask, image_rotary_emb
        if mask is not None:
            mask = pad(mask, (0, hidden_states.shape[1]), value=True)[:, None, None]
        angles = angles_of(torch.cat([of_text, of_picture]))
        return attend_jointly(attn, hidden_states, encoder_hidden_states, mask, angles)
