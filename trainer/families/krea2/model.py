"""Krea 2: one stream of patches and of twelve layers of Qwen3-VL, over Qwen-Image's latents."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .. import language, patches
from ..model import Tensors
from ..qwen_image.model import CLOSING, OPENING, OPENING_TOKENS, QwenLatentFamily

CLOSING_TOKENS = 5
TURBO_SHIFT = math.exp(1.15)


class Krea2(QwenLatentFamily):
    fused = f"{__package__}.fused"

    @cached_property
    def is_turbo(self) -> bool:
        return self.spec.is_distilled(self.model)

    def shift(self, tokens: int) -> float:
        return TURBO_SHIFT if self.is_turbo else super().shift(tokens)

    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        """The pipeline pads before the closing, but masks the padding and gives it no positions. So it is left out."""
        (prompt,) = prompts
        length = OPENING_TOKENS + max(0, self.settings.max_sequence_length - CLOSING_TOKENS)
        start = tokenizer(OPENING + prompt, max_length=length, truncation=True).input_ids
        return {"input_ids": torch.tensor([start + tokenizer(CLOSING).input_ids])}

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        states = language.hidden_states(module, tokens)
        return {"states": torch.stack([states[layer][:, OPENING_TOKENS:] for layer in self.text_layers], dim=2)}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        text_ids = torch.zeros(text["states"].shape[1], 3, device=noisy.device)
        velocity = denoiser(
            hidden_states=patches.pack(noisy),
            timestep=time,
            encoder_hidden_states=text["states"],
            encoder_attention_mask=text.get("states_mask"),
            position_ids=torch.cat([text_ids, patches.positions(noisy, axes=3)]),
            return_dict=False,
        )[0]
        return patches.unpack(velocity, like=noisy)

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        """The pipeline makes one table of positions for both prompts, so they must be equally long."""
        length = max(each["states"].shape[1] for each in (text, negative))
        arguments = language.masked_embeddings(text, negative)
        return {name: _lengthened(value, length) for name, value in arguments.items()} | {"guidance_scale": guidance}


def _lengthened(batch: Tensor, length: int) -> Tensor:
    return torch.cat([batch, batch.new_zeros(len(batch), length - batch.shape[1], *batch.shape[2:])], dim=1)


FAMILY = Krea2
