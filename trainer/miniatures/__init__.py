"""Tiny, complete pipelines with random weights, made offline, for tests and demonstrations."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..seeds import derive_seed
from . import pipelines
from .tokenizers import clip_tokenizer, qwen_tokenizer, t5_tokenizer

__all__ = ["KINDS", "build", "clip_tokenizer", "qwen_tokenizer", "t5_tokenizer"]

_PIPELINES: dict[str, Callable[[], Any]] = {
    "flux": partial(pipelines.flux, dev=True),
    "flux-schnell": partial(pipelines.flux, dev=False),
    "sd": partial(pipelines.sd, version=1),
    "sd2-v": partial(pipelines.sd, version=2),
    "sdxl": pipelines.sdxl,
    "sd3": pipelines.sd3,
    "flux2": pipelines.flux2,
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
    if kind == "sdxl":
        _overflow_fp16(pipeline.vae)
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
    stored = module.state_dict()
    for name, buffer in module.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer += 0.5 * torch.rand(buffer.shape, generator=generator)


@torch.no_grad()
def _narrow_posterior(vae: Any) -> None:
    """As with a trained VAE, let the picture decide its latent far more than the draw does."""
    _, log_variance = vae.quant_conv.bias.chunk(2)
    log_variance -= 6


@torch.no_grad()
def _overflow_fp16(vae: Any) -> None:
    """Give the VAE the fault of SDXL's: activations beyond fp16's range, just before a norm brings them back."""
    for block in (vae.encoder.mid_block, vae.decoder.up_blocks[-1]):
        block.resnets[-1].conv2.weight *= 1e5
