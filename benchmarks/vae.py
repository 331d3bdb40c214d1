"""What bf16, and the group norm that a VAE has on a GPU, do to pretrained VAEs.

python -m benchmarks.vae PHOTO...
"""

import argparse
from collections.abc import Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from torch import Tensor, nn

from trainer.models.group_norm import normalised

from .codecs import mean_error

VAES = ("stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae")
SIDE = 512
LEVELS = 127.5
"""Of an 8-bit picture, in one unit of the VAE's pixels."""


def pixels_of(photo: str) -> Tensor:
    square = ImageOps.fit(Image.open(photo).convert("RGB"), (SIDE, SIDE))
    return (torch.from_numpy(np.array(square)).permute(2, 0, 1)[None] / LEVELS - 1).contiguous()


def variants(name: str) -> Iterator[tuple[str, Any]]:
    """One VAE, changed further each time."""
    vae = AutoencoderKL.from_pretrained(name)
    yield "fp32", vae
    yield "bf16, torch's group norm", vae.bfloat16()
    for layer in vae.modules():
        if isinstance(layer, nn.GroupNorm):
            layer.forward = MethodType(normalised, layer)  # type: ignore[method-assign]
    yield "bf16, our group norm", vae


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+")
    photos = list(map(pixels_of, parser.parse_args().photos))
    print("| VAE | Run in | Latents | Round trip |\n|---|---|---|---|")
    for name in VAES:
        exact: list[Tensor] = []
        for title, vae in variants(name):
            latents = [vae.encode(photo.to(vae.dtype)).latent_dist.mean for photo in photos]
            exact = exact or latents
            decoded = torch.cat([vae.decode(latent).sample for latent in latents])
            levels = LEVELS * (decoded - torch.cat(photos)).square().mean().sqrt()
            print(f"| `{name}` | {title} | {mean_error(latents, exact)} | {levels:.2f} |", flush=True)


if __name__ == "__main__":
    main()
