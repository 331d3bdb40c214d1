"""Stable Diffusion 1.x and 2.x: a UNet that attends to CLIP's last layer."""

from typing import Any

from torch import Tensor, nn

from ..model import Family, Tensors


class StableDiffusion(Family):
    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        mask = tokens["attention_mask"] if self.model.config(encoder).get("use_attention_mask") else None
        return {"states": module(tokens["input_ids"], attention_mask=mask).last_hidden_state}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        return denoiser(noisy, time, encoder_hidden_states=text["states"], return_dict=False)[0]

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {
            "prompt_embeds": text["states"],
            "negative_prompt_embeds": negative["states"],
            "guidance_scale": guidance,
        }


FAMILY = StableDiffusion
