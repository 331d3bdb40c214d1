"""Stable Diffusion 3 and 3.5: a transformer over the latent and the tokens of two CLIP encoders and T5."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..model import Family, Tensors


class StableDiffusion3(Family):
    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        if encoder == "text_encoder_3":
            return {"states_3": module(tokens["input_ids"]).last_hidden_state}
        output = module(tokens["input_ids"], output_hidden_states=True)
        number = encoder.removeprefix("text_encoder")
        return {f"states{number}": output.hidden_states[-2], f"pooled{number}": output.text_embeds}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        return denoiser(
            hidden_states=noisy,
            timestep=time * 1000,
            encoder_hidden_states=_states(text),
            pooled_projections=_pooled(text),
            return_dict=False,
        )[0]

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {
            "prompt_embeds": _states(text),
            "pooled_prompt_embeds": _pooled(text),
            "negative_prompt_embeds": _states(negative),
            "negative_pooled_prompt_embeds": _pooled(negative),
            "guidance_scale": guidance,
        }


def _states(text: Tensors) -> Tensor:
    """The two CLIPs side by side and padded to T5's width, then T5's tokens."""
    clip, t5 = torch.cat([text["states"], text["states_2"]], dim=-1), text["states_3"]
    return torch.cat([pad(clip, (0, t5.shape[-1] - clip.shape[-1])), t5], dim=1)


def _pooled(text: Tensors) -> Tensor:
    return torch.cat([text["pooled"], text["pooled_2"]], dim=-1)


FAMILY = StableDiffusion3
