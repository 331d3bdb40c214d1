"""What a model family tells the trainer. A family describes; the training step belongs to `training`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from ..config import Settings
from ..models import Model

Tensors = dict[str, Tensor]


class Objective(Protocol):
    """How pictures are noised, and what the denoiser should answer. Tensors are fp32, with the batch first."""

    def draw(self, latent: Tensor, generator: torch.Generator) -> Tensors:
        """Noise one latent (C, H, W) on the CPU.

        Returns `noisy`, `target`, the scalar `time` in the unit that `Family.predict` takes, and the scalar `weight`
        of this sample's mean squared error.
        """


class Family(ABC):
    blocks: ClassVar[tuple[str, ...]]
    """Class names of the repeated modules, text encoders' included: the units of sharding, recompute and compiling."""
    objective: Objective

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings

    @abstractmethod
    def encode_pixels(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of the normalised latents of pictures (B, 3, H, W) in [-1, 1]."""

    @abstractmethod
    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        """The inputs of the text encoder called `encoder`, padded to a fixed length."""

    @abstractmethod
    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        """That encoder's share of the conditioning, batch first, under keys that no other encoder uses."""

    @abstractmethod
    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        """Call the denoiser as the stock pipeline does, and return its answer in the shape of `noisy`.

        `text` holds every encoder's share. Each row of `geometry` is a photo's original height and width, the top and
        left of its crop, and the crop's height and width. Nothing here may wait for the GPU or copy from the host.
        """

    @abstractmethod
    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        """What the stock pipeline takes in place of a prompt. `negative` is the empty prompt's conditioning."""
