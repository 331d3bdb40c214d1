"""FLUX.2 dev: a larger klein that is told its guidance, and reads three layers of Mistral Small."""

from functools import partial
from typing import Any

import torch
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from torch import Tensor

from ..flux2.model import Flux2Klein
from ..model import Tensors


class Flux2Dev(Flux2Klein):
    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        padding = {"padding": "max_length", "max_length": self.settings.max_sequence_length, "truncation": True}
        tokens = tokenizer.apply_chat_template(format_input(prompts), return_dict=True, return_tensors="pt", **padding)
        return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        guided: Any = partial(denoiser, guidance=torch.full_like(time, self.settings.guidance_scale))
        return super().predict(guided, noisy, time, text, geometry)

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {"prompt_embeds": text["states"], "guidance_scale": guidance}


FAMILY = Flux2Dev
