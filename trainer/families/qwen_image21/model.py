"""Qwen-Image 2.1: one stream, Qwen3-VL's tokens and then single latent pixels, from a VAE with transparency."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from diffusers.models.embeddings import Timesteps
from torch import Tensor, nn
from torch.nn.functional import pad

from .. import language
from ..model import Tensors
from ..qwen_image.model import CLOSING, QwenLatentFamily
from .forward import forward

SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
TOKENS_IN_A_SLOT = 4


class QwenImage21(QwenLatentFamily):
    rounds_time = True
    time_scale = 1
    fused = f"{__package__}.fused"

    def encode_pixels(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return super().encode_pixels(vae, pad(pixels, (0, 0, 0, 0, 0, 1), value=1))  # opaque

    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        (prompt,), words = prompts, tokenizer.tokenizer
        dropped = len(words(SYSTEM).input_ids)
        ids = words(f"{SYSTEM}<|im_start|>user\n{prompt or ' '}{CLOSING}", return_tensors="pt").input_ids
        ids = ids[:, : dropped + self.settings.max_sequence_length]
        return {"input_ids": ids, "kept": torch.arange(ids.shape[1])[None] >= dropped}

    def used_part(self, encoder: nn.Module) -> nn.Module:
        return language.up_to(encoder)

    def encode_text(self, encoder: str, module: Any, tokens: Tensors) -> Tensors:
        """The last layer's states, before the norm that transformers applies to them."""
        with module.get_decoder().norm.register_forward_hook(lambda norm, inputs, output: inputs[0]):
            states = language.hidden_states(module, {"input_ids": tokens["input_ids"]})[-1]
        return {"states": states[:, tokens["kept"][0]]}

    def collate(self, rows: Sequence[Tensors]) -> Tensors:
        return language.apart(rows)

    def prepare(self, denoiser: Any) -> None:
        denoiser.forward = partial(forward, denoiser)
        # The same sines without a table of frequencies, which the engine would round to bf16.
        denoiser.time_text_embed.time_proj = Timesteps(256, flip_sin_to_cos=True, downscale_freq_shift=0, scale=1000)

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        """A picture's position follows its prompt's end, padding included, so each sample has a call of its own.

        Even where lengths agree: under ZeRO-3 all ranks must make equally many calls.
        """
        samples = zip(noisy.split(1), time.split(1), text.values(), strict=True)
        return torch.cat([_velocity(denoiser, latent, level, prompt[None]) for latent, level, prompt in samples])

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        both = (language.padded([{"states": states} for states in each.values()]) for each in (text, negative))
        return {**language.masked_embeddings(*both), "true_cfg_scale": guidance, "use_kv_cache": False}


def _velocity(denoiser: nn.Module, noisy: Tensor, time: Tensor, states: Tensor) -> Tensor:
    tokens, length = noisy.flatten(2).transpose(1, 2), states.shape[1]
    is_picture = torch.arange(length + tokens.shape[1] // TOKENS_IN_A_SLOT, device=noisy.device) >= length
    output = denoiser(
        hidden_states=tokens,
        timestep=time,
        encoder_hidden_states=states,
        img_shapes=[[(1, *noisy.shape[-2:])]],
        img_mask=is_picture[None],
        return_dict=False,
    )[0]
    return output[:, length:].transpose(1, 2).reshape(noisy.shape)


FAMILY = QwenImage21
