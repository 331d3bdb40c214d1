"""FLUX.2 klein: a transformer over patches and three layers of the language model Qwen3."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import language, patches
from ..model import Family, Tensors


class Flux2LatentFamily(Family):
    rounds_time = True

    def encode_pixels(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mode = vae.encode(pixels.to(vae.dtype)).latent_dist.mode().float()
        # The statistics are kept for each channel of a packed patch.
        mean, variance = vae.bn.running_mean.float(), vae.bn.running_var.float()
        tokens = (patches.pack(mode) - mean) / (variance + vae.config.batch_norm_eps).sqrt()
        return patches.unpack(tokens, like=mode), torch.zeros_like(mode)


class Flux2Klein(Flux2LatentFamily):
    fused = f"{__package__}.fused"

    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        return super().tokenize(encoder, tokenizer, texts)

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        states = language.hidden_states(module, tokens)
        return {"states": torch.cat([states[layer] for layer in self.text_layers], dim=-1)}

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        text_ids = torch.zeros(text["states"].shape[1], 4, device=noisy.device)
        text_ids[:, 3] = torch.arange(len(text_ids), device=noisy.device)
        references = text.get("references")
        velocity = denoiser(
            hidden_states=patches.pack(noisy, references),
            timestep=time,
            encoder_hidden_states=text["states"],
            img_ids=patches.positions(noisy, 4, references, self.spec.reference_frames).expand(len(noisy), -1, -1),
            txt_ids=text_ids.expand(len(noisy), -1, -1),
            return_dict=False,
        )[0]
        return patches.unpack(velocity, like=noisy)

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        return {
            "prompt_embeds": text["states"],
            "negative_prompt_embeds": negative["states"],
            "guidance_scale": guidance,
        }


FAMILY = Flux2Klein
