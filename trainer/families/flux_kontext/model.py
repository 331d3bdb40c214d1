"""FLUX.1 Kontext: FLUX.1 dev, taught to read a reference picture's patches after those that it draws."""

import torch

from ..flux.model import Flux


class FluxKontext(Flux):
    @property
    def vae_dtype(self) -> torch.dtype:
        """The pipeline passes a reference to the VAE, and its latents on to the denoiser, without a cast."""
        return self.dtype


FAMILY = FluxKontext
