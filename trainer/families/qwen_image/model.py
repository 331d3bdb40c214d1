"""Qwen-Image: two streams, of patches and of Qwen2.5-VL's last layer, over the latents of a VAE made for films."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import language, patches
from ..model import Family, Tensors

OPENING = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
CLOSING = "<|im_end|>\n<|im_start|>assistant\n"
OPENING_TOKENS = 34


class QwenLatentFamily(Family):
    def encode_pixels(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        posterior = vae.encode(pixels.to(vae.dtype)[:, :, None]).latent_dist
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=pixels.device)
        centre, spread = statistics[..., None, None]
        return (posterior.mean[:, :, 0].float() - centre) / spread, posterior.std[:, :, 0].float() / spread

    def collate(self, rows: Sequence[Tensors]) -> Tensors:
        return language.padded(rows)


class QwenImage(QwenLatentFamily):
    rounds_time = True
    time_scale = 1
    fused = f"{__package__}.fused"

    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        texts = [OPENING + prompt + CLOSING for prompt in prompts]
        length = OPENING_TOKENS + self.settings.max_sequence_length
        return {"input_ids": tokenizer(texts, max_length=length, truncation=True, return_tensors="pt").input_ids}

    def used_part(self, encoder: nn.Module) -> nn.Module:
        return language.up_to(encoder)

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        return {"states": language.hidden_states(module, tokens)[-1][:, OPENING_TOKENS:]}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        references = text.get("references")
        pictures = (noisy,) if references is None else (noisy, *references.unbind(1))
        velocity = denoiser(
            hidden_states=patches.pack(noisy, references),
            timestep=time,
            encoder_hidden_states=text["states"],
            encoder_hidden_states_mask=text.get("states_mask"),
            img_shapes=[[(1, each.shape[-2] // 2, each.shape[-1] // 2) for each in pictures]] * len(noisy),
            return_dict=False,
        )[0]
        return patches.unpack(velocity, like=noisy)

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {**language.masked_embeddings(text, negative), "true_cfg_scale": guidance}


FAMILY = QwenImage
