"""Z-Image: one stream of patches and Qwen3's tokens. It takes lists, so prompts keep their own lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import language
from ..model import Family, Tensors


class ZImage(Family):
    fused = f"{__package__}.fused"

    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True, enable_thinking=True)
        return super().tokenize(encoder, tokenizer, texts)

    def encode_text(self, encoder: str, module: Any, tokens: Tensors) -> Tensors:
        (mask,) = tokens["attention_mask"].bool()  # a frozen encoder is given one prompt at a time
        return {"states": language.hidden_states(module, tokens)[max(self.text_layers)][:, mask]}

    def collate(self, rows: Sequence[Tensors]) -> Tensors:
        return {f"{key}/{index}": value for index, row in enumerate(rows) for key, value in row.items()}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        """Its time runs from noise to picture, and so does its velocity. Each picture is a film of one frame."""
        velocities = denoiser(list(noisy[:, :, None]), 1 - time, list(text.values()), return_dict=False)[0]
        return -torch.stack(velocities)[:, :, 0]

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {
            "prompt_embeds": list(text.values()),
            "negative_prompt_embeds": list(negative.values()),
            "guidance_scale": guidance,
        }


FAMILY = ZImage
