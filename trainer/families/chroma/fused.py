"""Chroma's attention is FLUX.1's."""

from diffusers.models.transformers.transformer_flux import FluxAttention
from torch import nn

from ..fused.attention import Processor, set_processors


def fuse(denoiser: nn.Module) -> None:
    set_processors(denoiser, FluxAttention, Processor())
