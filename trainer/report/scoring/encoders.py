"""Pictures and prompts as unit vectors, whose dot products are the scores."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from ...data import open_photo

Picture = Image.Image | Path

BATCH = 8
FILES_ONLY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


class Embedder(ABC):
    def __init__(self, folder: Path) -> None:
        self.recipe = json.loads((folder / "preprocessor_config.json").read_text())
        with torch.random.fork_rng(devices=[]):  # loading may draw numbers, which training must not notice
            self.model = AutoModel.from_pretrained(folder, dtype=torch.float32, **FILES_ONLY).eval()
        self.pictures([Image.new("RGB", (1, 1))])  # a model of the wrong kind fails here, and not in mid-run

    @torch.no_grad()
    def pictures(self, pictures: Iterable[Picture]) -> Tensor:
        pixels = (preprocess(open_photo(each) if isinstance(each, Path) else each, self.recipe) for each in pictures)
        features = []
        while batch := list(islice(pixels, BATCH)):
            features.append(self._features(torch.stack(batch)))
        return normalize(torch.cat(features), dim=-1)

    @abstractmethod
    def _features(self, pixels: Tensor) -> Tensor: ...


class Dino(Embedder):
    """The class token of a self-supervised ViT, which tells one dog from another where CLIP sees two dogs."""

    def _features(self, pixels: Tensor) -> Tensor:
        return self.model(pixel_values=pixels).last_hidden_state[:, 0]


class Clip(Embedder):
    """Pictures and prompts in one space."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, **FILES_ONLY)
        self.prompts(["a photo"])

    @torch.no_grad()
    def prompts(self, prompts: Sequence[str]) -> Tensor:
        longest = self.model.config.text_config.max_position_embeddings
        tokens = self.tokenizer(list(prompts), padding=True, truncation=True, max_length=longest, return_tensors="pt")
        pooled = self.model.text_model(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask).pooler_output
        return normalize(self.model.text_projection(pooled), dim=-1)

    def _features(self, pixels: Tensor) -> Tensor:
        return self.model.visual_projection(self.model.vision_model(pixel_values=pixels).pooler_output)


def preprocess(picture: Image.Image, recipe: dict[str, Any]) -> Tensor:
    """Resize, crop and normalise as the model's preprocessor_config.json says. transformers' own wants torchvision."""
    side = _side(recipe["size"])
    crop = _side(recipe.get("crop_size") or side)
    width, height = (int(side * length / min(picture.size)) for length in picture.size)
    left, top = (width - crop) // 2, (height - crop) // 2
    resized = picture.convert("RGB").resize((width, height), recipe.get("resample", Image.Resampling.BICUBIC))
    pixels = np.asarray(resized.crop((left, top, left + crop, top + crop))) / 255
    return torch.from_numpy((pixels - recipe["image_mean"]) / recipe["image_std"]).float().permute(2, 0, 1)


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
