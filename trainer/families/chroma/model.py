"""Chroma: FLUX.1 schnell without CLIP, with one small network in the place of every block's modulation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .. import patches
from ..model import Family, Tensors


class Chroma(Family):
    rounds_time = True
    fused = f"{__package__}.fused"

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        """The pipeline's mask is of floats, which attention adds to its scores. So the padding counts, and is kept."""
        states = module(**tokens).last_hidden_state
        with_first_padding = pad(tokens["attention_mask"][:, :-1], (1, 0), value=1)
        return {"states": states, "mask": with_first_padding.to(states.dtype)}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        tokens = patches.pack(noisy)
        velocity = denoiser(
            hidden_states=tokens,
            timestep=time,
            encoder_hidden_states=text["states"],
            attention_mask=pad(text["mask"], (0, tokens.shape[1]), value=1),
            img_ids=patches.positions(noisy, axes=3),
            txt_ids=torch.zeros(text["states"].shape[1], 3, device=noisy.device),
            return_dict=False,
        )[0]
        return patches.unpack(velocity, like=noisy)

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {
            "prompt_embeds": text["states"],
            "prompt_attention_mask": text["mask"],
            "negative_prompt_embeds": negative["states"],
            "negative_prompt_attention_mask": negative["mask"],
            "guidance_scale": guidance,
        }


FAMILY = Chroma
