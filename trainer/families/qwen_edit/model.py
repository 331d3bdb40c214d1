"""Qwen-Image-Edit: Qwen-Image, whose references follow the picture's patches and are shown to Qwen2.5-VL as well."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock
from PIL.Image import Image, Resampling
from torch import nn

from ..model import Tensors
from ..qwen_image.model import CLOSING, QwenImage

OPENING = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n"
)
OPENING_TOKENS = 64
PICTURE = "Picture {}: <|vision_start|><|image_pad|><|vision_end|>"


class QwenEdit(QwenImage):
    sees_references = True
    label = PICTURE

    @property
    def vae_dtype(self) -> torch.dtype:
        """The pipeline passes a reference to the VAE, and its latents on to the denoiser, without a cast."""
        return self.dtype

    def fit_reference(self, picture: Image) -> Image:
        return _with_area(picture, stock.VAE_IMAGE_SIZE)

    def as_seen(self, picture: Image) -> Image:
        """A reference at the size in which the text encoder is shown it."""
        return _with_area(picture, stock.CONDITION_IMAGE_SIZE)

    def tokenize_edit(self, encoder: str, tokenizer: Any, prompt: str, references: Sequence[Image]) -> Tensors:
        words, limit = tokenizer.tokenizer, self.settings.max_sequence_length
        if len(ids := words(prompt).input_ids) > limit:
            prompt = words.decode(ids[:limit])
        labels = "".join(self.label.format(number) for number, _ in enumerate(references, 1))
        pictures = list(map(self.as_seen, references))
        inputs = tokenizer(text=[OPENING + labels + prompt + CLOSING], images=pictures, return_tensors="pt")
        return {key: inputs[key] for key in ("input_ids", "attention_mask", "pixel_values", "image_grid_thw")}

    def used_part(self, encoder: Any) -> nn.Module:
        return encoder.base_model

    def encode_text(self, encoder: str, module: Any, tokens: Tensors) -> Tensors:
        return {"states": module.base_model(**tokens, use_cache=False).last_hidden_state[:, OPENING_TOKENS:]}


def _with_area(picture: Image, area: int) -> Image:
    return picture.resize(stock.calculate_dimensions(area, picture.width / picture.height), Resampling.LANCZOS)


FAMILY = QwenEdit
