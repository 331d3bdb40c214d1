"""Qwen-Image's attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fused.attention import angles_of, attend_jointly, fits, pass_as_pairs


def fuse(denoiser: Any) -> None:
    for block in denoiser.transformer_blocks:
        if fits(block.attn):
            block.attn.set_processor(_Processor())
            pass_as_pairs(block)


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
