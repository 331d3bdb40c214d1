"""Latents as sequences of 2×2 patches, the form in which Flux transformers read and write them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle


def pack(latents: Tensor, references: Tensor | None = None) -> Tensor:
    """(B, C, H, W) to (B, H/2 · W/2, 4C), row by row. The patches of `references`, (B, R, C, H, W), follow."""
    if references is not None:
        return torch.cat([pack(each) for each in (latents, *references.unbind(1))], dim=1)
    return pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2).contiguous()


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    """Without the patches of any references."""
    rows, columns = like.shape[-2] // 2, like.shape[-1] // 2
    return pixel_shuffle(tokens[:, : rows * columns].transpose(1, 2).unflatten(2, (rows, columns)), 2)


def positions(latents: Tensor, axes: int, references: Tensor | None = None, frames: Sequence[int] = ()) -> Tensor:
    """Each patch's coordinates for the rotary embedding: (frame, row, column), then zeros up to `axes`.

    The picture is frame 0, and its references take the first of `frames`.
    """
    frames = () if references is None else frames[: references.shape[1]]
    rows, columns = latents.shape[-2] // 2, latents.shape[-1] // 2
    ids = torch.zeros(1 + len(frames), rows, columns, axes, device=latents.device)  # fp32: bf16 cannot count past 256
    for index, frame in enumerate(frames, 1):
        ids[index, ..., 0].fill_(frame)
    ids[..., 1] = torch.arange(rows, device=latents.device)[:, None]
    ids[..., 2] = torch.arange(columns, device=latents.device)
    return ids.flatten(0, 2)
