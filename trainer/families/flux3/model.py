"""FLUX.3 klein: picture, references and eight layers of Qwen3-VL pass blocks of their own, and then shared ones."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from .. import language, patches
from ..flux2.model import Flux2LatentFamily
from ..model import Tensors

WINDOW = 80
"""A prompt is padded to a multiple of so many tokens, and the transformer attends to the padding."""


class Flux3Klein(Flux2LatentFamily):
    fused = f"{__package__}.fused"

    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        (prompt,), words, limit = prompts, tokenizer.tokenizer, self.settings.max_sequence_length
        chat = [[{"role": "user", "content": prompt}]]
        (text,) = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        length = min(WINDOW * math.ceil(len(words(text).input_ids) / WINDOW), limit)
        padding = {"padding": "max_length", "padding_side": "right", "max_length": length, "truncation": True}
        tokens = words(text, return_tensors="pt", **padding)
        positions = torch.arange(length).where(tokens.attention_mask.bool(), 1)
        return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask, "position_ids": positions}

    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        states = language.hidden_states(module, tokens)
        return {"states": torch.cat([states[layer] for layer in self.text_layers], dim=-1)}

    def collate(self, rows: Sequence[Tensors]) -> Tensors:
        return language.apart(rows)

    def prepare(self, denoiser: nn.Module) -> None:
        for norm in denoiser.modules():
            if isinstance(norm, nn.RMSNorm):
                norm.forward = partial(_in_fp32, norm)  # type: ignore[method-assign]

    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        """No mask can hide what would even out the prompts' lengths, so each sample has a call of its own.

        Even where lengths agree: under ZeRO-3 all ranks must make equally many calls.
        """
        references = text.get("references")
        ids = patches.positions(noisy, 3, references, self.spec.reference_frames)
        ids = torch.cat([torch.zeros_like(ids[:, :1]), ids[:, 1:] / 2, ids[:, :1]], dim=1)
        tokens, size = patches.pack(noisy, references), noisy[0, 0].numel() // 4
        velocities = []
        for index, (sample, level) in enumerate(zip(tokens.split(1), time.split(1), strict=True)):
            states = text[f"states/{index}"]
            text_ids = ids.new_zeros(len(states), 4)
            text_ids[:, 3] = torch.arange(len(states), device=noisy.device)
            velocities += denoiser(
                hidden_states=sample[:, :size],
                encoder_hidden_states=states[None],
                timestep=level,
                # A flow map gives the mean velocity over a jump. For a jump of no length, that is the velocity.
                target_timestep=level if self._is_flow_map else None,
                img_ids=ids[:size],
                txt_ids=text_ids,
                image_cond_hidden_states=None if references is None else sample[:, size:],
                image_cond_ids=None if references is None else ids[size:],
                return_dict=False,
            )
        return patches.unpack(torch.cat(velocities), like=noisy)

    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        away = {} if self._is_flow_map else {"negative_prompt_embeds": negative["states/0"][None]}
        return {"prompt_embeds": text["states/0"][None], **away, "guidance_scale": guidance}

    @cached_property
    def _is_flow_map(self) -> bool:
        return self.spec.is_distilled(self.model)


def _in_fp32(norm: nn.RMSNorm, values: Tensor) -> Tensor:
    """diffusers keeps these weights in fp32, as their input is. The engine has one precision for all."""
    return rms_norm(values, norm.normalized_shape, norm.weight.float(), norm.eps)


FAMILY = Flux3Klein
