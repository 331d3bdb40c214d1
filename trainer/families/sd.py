"""Stable Diffusion 1.x and 2.x: a UNet that attends to CLIP's last layer."""

from typing import Any

from torch import Tensor, nn

from ..config import Settings
from ..models import Model
from .base import Family
from .objectives import Diffusion, Tensors


class StableDiffusion(Family):
    blocks = ("ResnetBlock2D", "Transformer2DModel", "CLIPEncoderLayer")

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.objective = Diffusion(settings, model.config("scheduler"))
        self.masks_padding = model.config("text_encoder").get("use_attention_mask", False)

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        mask = tokens["attention_mask"] if self.masks_padding else None
        return {"states": module(tokens["input_ids"], attention_mask=mask).last_hidden_state}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        return denoiser(noisy, time, encoder_hidden_states=text["states"], return_dict=False)[0]

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {
            "prompt_embeds": text["states"],
            "negative_prompt_embeds": negative["states"],
            "guidance_scale": guidance,
        }
