"""Tiny, complete pipelines with random weights, made offline, for tests and demonstrations."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..seeds import derive_seed
from . import pipelines
from .tokenizers import clip_tokenizer, t5_tokenizer

__all__ = ["KINDS", "build", "clip_tokenizer", "t5_tokenizer"]

_PIPELINES: dict[str, Callable[[], Any]] = {
    "flux": partial(pipelines.flux, dev=True),
    "flux-schnell": partial(pipelines.flux, dev=False),
    "sd": partial(pipelines.sd, version=1),
    "sd2-v": partial(pipelines.sd, version=2),
}
KINDS = tuple(_PIPELINES)


def build(kind: str, folder: Path) -> Path:
    """Write the miniature of this kind, always with the same weights, as a diffusers folder."""
    with torch.random.fork_rng(devices=[]):
        pipeline = _PIPELINES[kind]()
    for name, component in pipeline.components.items():
        if isinstance(component, nn.Module):
            _randomise(component, derive_seed(0, kind, name))
    _narrow_posterior(pipeline.vae)
    pipeline.save_pretrained(folder)
    return Path(folder)


@torch.no_grad()
def _randomise(module: nn.Module, seed: int) -> None:
    """Unlike the libraries' initialisers, leave nothing at zero or one, where it would hide a tensor that is lost."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5, generator=generator)
        else:
            parameter.normal_(mean=0.0 if name.endswith("bias") else 1.0, std=0.1, generator=generator)


@torch.no_grad()
def _narrow_posterior(vae: Any) -> None:
    """As with a trained VAE, let the picture decide its latent far more than the draw does."""
    _, log_variance = vae.quant_conv.bias.chunk(2)
    log_variance -= 6
