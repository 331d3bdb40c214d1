"""Stock VAEs whose weights are set by hand, since training one would take longer than the whole demo."""

from typing import Any

import diffusers
import torch
from torch import Tensor

FAINT = 1e-5


@torch.no_grad()
def transparent_vae() -> Any:
    """Its latent is the picture itself."""
    vae = _linear_vae(channels=3, levels=1, side=32, scale=2.0)
    pairs = torch.cat([torch.eye(3), -torch.eye(3)])
    for half in (vae.encoder, vae.decoder):
        half.conv_in.weight[:, :, 1, 1] = FAINT * pairs
        half.conv_out.weight[:3, :, 1, 1] = pairs.T
    return vae


@torch.no_grad()
def halving_vae(side: int) -> Any:
    """Its latent holds the mean and the three differences of every 2 x 2 pixels, which leaves a quarter of the tokens.

    The decoder's convolutions cannot tell odd pixels from even ones. The closest they come to the picture is the mean
    of each pixel and the one before it, so the encoder sharpens in advance.
    """
    vae = _linear_vae(channels=12, levels=2, side=side, scale=4.0)
    encoder, decoder = vae.encoder, vae.decoder
    keep = _filters([[[0, 1, 0], [0, 0, 0]], [[0, 0, 0], [0, 1, 0]]])
    sharpen = _filters([[[-0.25, 1.5, -0.25]], [[0, 0, 0]]])
    split = _filters([[[0.5, 0.5, 0], [0, 0, 0]], [[-1, 1, 0], [0, 0, 0]]])
    means_and_steps = _filters([[[0, 1, 0], [0, 0, 0]], [[0, 0.5, -0.5], [0, 0.25, -0.25]]])
    join = _filters([[[0, 1, 0], [1, 0, 0]]])

    encoder.conv_in.weight[:12] = FAINT * sharpen
    encoder.down_blocks[0].downsamplers[0].conv.weight[:, :12] = torch.cat([split, -split])
    encoder.conv_out.weight[:12] = torch.cat([keep, -keep], dim=1)
    decoder.conv_in.weight[:12] = FAINT * keep
    decoder.up_blocks[0].upsamplers[0].conv.weight[:, :12] = torch.cat([means_and_steps, -means_and_steps])
    decoder.conv_out.weight[:] = torch.cat([join, -join], dim=1)
    return vae


def _filters(taps: list[list[list[float]]]) -> Tensor:
    """The convolution that applies `taps`, indexed by output, input and offset, down and across each colour."""
    line = torch.tensor(taps, dtype=torch.float32)
    return torch.einsum("aby,cdx,ef->acebdfyx", line, line, torch.eye(3)).flatten(3, 5).flatten(0, 2)


def _linear_vae(channels: int, levels: int, side: int, scale: float) -> Any:
    """A VAE with nothing but its plain convolutions left to set: the residual blocks are zero.

    Each channel must reach the final group norm as a pair x, -x, so faint that the norm's epsilon outweighs its
    variance and the norm is linear. SiLU(x) - SiLU(-x) is then x again.
    """
    vae = diffusers.AutoencoderKL(
        sample_size=side,
        latent_channels=channels,
        block_out_channels=(2 * channels,) * levels,
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        norm_num_groups=1,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
        scaling_factor=scale,
        shift_factor=0.0,
    )
    for parameter in vae.parameters():
        parameter.zero_()
    for half in (vae.encoder, vae.decoder):
        half.conv_norm_out.weight.fill_(half.conv_norm_out.eps**0.5 / FAINT)
    vae.encoder.conv_out.bias[channels:] = -20  # the logarithm of the latent's variance
    return vae
