"""SDXL: a UNet that attends to two CLIP encoders, and is told each photo's size and crop."""

from typing import Any

import torch
from torch import Tensor, nn

from ..model import Family, Tensors


class StableDiffusionXL(Family):
    fused = f"{__package__}.fused"

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        output = module(tokens["input_ids"], output_hidden_states=True)
        if encoder == "text_encoder":
            return {"states": output.hidden_states[-2]}
        return {"states_2": output.hidden_states[-2], "pooled": output.text_embeds}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        return denoiser(
            noisy,
            time,
            encoder_hidden_states=_states(text),
            added_cond_kwargs={"text_embeds": text["pooled"], "time_ids": geometry.float()},
            return_dict=False,
        )[0]

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        if self.model.index.get("force_zeros_for_empty_prompt", True):
            negative = {name: torch.zeros_like(tensor) for name, tensor in negative.items()}
        return {
            "prompt_embeds": _states(text),
            "pooled_prompt_embeds": text["pooled"],
            "negative_prompt_embeds": _states(negative),
            "negative_pooled_prompt_embeds": negative["pooled"],
            "guidance_scale": guidance,
        }


def _states(text: Tensors) -> Tensor:
    return torch.cat([text["states"], text["states_2"]], dim=-1)


FAMILY = StableDiffusionXL
