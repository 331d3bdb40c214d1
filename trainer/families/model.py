"""What a model family tells the trainer. A family describes; the training step belongs to `train`.

Outside a block's forward its parameters may be empty placeholders, so a family calls modules and reads configs, and
never looks at a weight of the denoiser or of a text encoder.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from ..config import Settings
from . import SPECS, language
from .objectives import Diffusion, Flow, Objective, scheduler_shift
from .objectives import Tensors as Tensors
from .spec import Configs

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Family(ABC):
    rounds_time = False
    """Whether the denoiser turns the noise level into a timestep in its own precision, and not in fp32."""
    time_scale = 1000
    """What it multiplies the level by while it is still in that precision."""
    sees_references = False
    """Whether the text encoder is shown an edit's references."""
    fused: str | None = None
    """The module whose `fuse` speeds up the denoiser. It is imported only once Triton is known to run."""

    def __init__(self, model: Configs, settings: Settings) -> None:
        self.model, self.settings, self.spec = model, settings, SPECS[model.family]
        self.text_layers = self.spec.text_layers(model)

    @cached_property
    def objective(self) -> Objective:
        pixels = (self.model.token_side // self.model.vae_scale) ** 2
        if self.spec.objective == "diffusion":
            return Diffusion(self.settings, self._scheduler)
        time_dtype = self.dtype if self.rounds_time else torch.float32
        return Flow(self.settings, lambda h, w: self.shift(tokens=h * w // pixels), time_dtype, self.time_scale)

    def shift(self, tokens: int) -> float:
        """The shift with which the stock pipeline samples a picture of so many tokens."""
        return scheduler_shift(self._scheduler, tokens)

    @cached_property
    def _scheduler(self) -> dict[str, Any]:
        return self.model.config("scheduler")

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the denoiser runs in."""
        return DTYPES[self.settings.mixed_precision]

    @property
    def vae_dtype(self) -> torch.dtype:
        """The precision to run the VAE in. SDXL's overflows in fp16, and only a config can vouch for another."""
        overflows = self.dtype == torch.float16 and self.model.config("vae").get("force_upcast", True)
        return torch.float32 if overflows else self.dtype

    def encode_pixels(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation, in fp32, of the normalised latents of pictures (B, 3, H, W) in [-1, 1]."""
        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
        scale, shift = vae.config.scaling_factor, vae.config.shift_factor or 0.0
        return (posterior.mean.float() - shift) * scale, posterior.std.float() * scale

    def tokenize(self, encoder: str, tokenizer: Any, prompts: list[str]) -> Tensors:
        """The inputs of the text encoder called `encoder`, padded to a fixed length."""
        is_clip = self.model.config(encoder)["model_type"].startswith("clip")
        length = tokenizer.model_max_length if is_clip else self.settings.max_sequence_length
        tokens = tokenizer(prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}

    def tokenize_edit(self, encoder: str, tokenizer: Any, prompt: str, references: Sequence[Image]) -> Tensors:
        """The same for one prompt, with the references if the encoder sees them."""
        return self.tokenize(encoder, tokenizer, [prompt])

    def fit_reference(self, picture: Image) -> Image:
        """A reference at the size in which the stock pipeline gives it to the VAE."""
        return picture

    def used_part(self, encoder: nn.Module) -> nn.Module:
        """As much of a frozen text encoder as `encode_text` needs. The weights of the rest are never read."""
        return language.up_to(encoder, max(self.text_layers)) if self.text_layers else encoder

    def collate(self, rows: Sequence[Tensors]) -> Tensors:
        """Several prompts' tensors as those of one batch."""
        return {key: torch.stack([row[key] for row in rows]) for key in sorted(rows[0])}

    def prepare(self, denoiser: nn.Module) -> None:  # noqa: B027
        """Make the denoiser fit to be trained on any device, with the same answers and the same parameters."""

    def fuse(self, denoiser: nn.Module) -> None:
        """Put faster equivalents in the place of the denoiser's layers. They need a GPU and Triton."""
        if self.fused:
            import_module(self.fused).fuse(denoiser)

    @abstractmethod
    def encode_text(self, encoder: str, module: nn.Module, tokens: Tensors) -> Tensors:
        """That encoder's share of the conditioning, batch first, under keys that no other encoder uses."""

    @abstractmethod
    def predict(self, denoiser: nn.Module, noisy: Tensor, time: Tensor, text: Tensors, geometry: Tensor) -> Tensor:
        """Call the denoiser as the stock pipeline does, and return its answer in the shape of `noisy`.

        `text` holds every encoder's share and, for an edit, the latents of its "references" (B, R, C, H, W). Each row
        of `geometry` is a photo's original height and width, the top and left of its crop, and the crop's height and
        width. Nothing here may wait for the GPU or copy from the host.
        """

    @abstractmethod
    def pipeline_arguments(self, text: Tensors, negative: Tensors, guidance: float) -> dict[str, Any]:
        """What the stock pipeline takes in place of a prompt. `negative` is the empty prompt's conditioning."""


def family_for(model: Configs, settings: Settings) -> Family:
    return import_module(f".{model.family}.model", __package__).FAMILY(model, settings)
