"""FLUX.2 dev: a larger klein that is told its guidance, and reads three layers of Mistral Small."""

from functools import partial
from typing import Any

import torch
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from torch import Tensor, nn

from .. import language
from ..flux2.model import Flux2Klein
from ..model import Tensors

MISTRAL_LAYERS = (10, 20, 30)


class Flux2Dev(Flux2Klein):
    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        padding = {"padding": "max_length", "max_length": self.settings.max_sequence_length, "truncation": True}
        tokens = tokenizer.apply_chat_template(format_input(prompts), return_dict=True, return_tensors="pt", **padding)
        return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}

    def used_part(self, encoder: nn.Module) -> nn.Module:
        return language.up_to(encoder, max(MISTRAL_LAYERS))

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        states = language.hidden_states(module, tokens)
        return {"states": torch.cat([states[layer] for layer in MISTRAL_LAYERS], dim=-1)}

    def predict(self, denoiser: Any, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        guided: Any = partial(denoiser, guidance=torch.full_like(time, self.settings.guidance_scale))
        return super().predict(guided, noisy, time, text, geometry)

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {"prompt_embeds": text["states"], "guidance_scale": guidance}


FAMILY = Flux2Dev
