"""Latents as sequences of 2×2 patches, the form in which Flux transformers read and write them."""

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle


def pack(latents: Tensor) -> Tensor:
    """(B, C, H, W) to (B, H/2 · W/2, 4C), row by row."""
    return pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2).contiguous()


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[-2] // 2, like.shape[-1] // 2)), 2)


def positions(latents: Tensor, axes: int) -> Tensor:
    """Each patch's coordinates for the rotary embedding: (0, row, column), then zeros up to `axes`."""
    rows, columns = latents.shape[-2] // 2, latents.shape[-1] // 2
    ids = torch.zeros(rows, columns, axes, device=latents.device)  # fp32: bf16 cannot count past 256
    ids[..., 1] = torch.arange(rows, device=latents.device)[:, None]
    ids[..., 2] = torch.arange(columns, device=latents.device)
    return ids.flatten(0, 1)
