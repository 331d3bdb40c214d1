"""A Flux small enough to learn a subject from nothing on two cores: the real classes, at 32 px."""

from pathlib import Path
from typing import Any

import diffusers
import torch

from ..miniatures import pipelines

SIDE = 32


def write_base(folder: Path) -> Path:
    """Always the same weights, so that an interrupted demo resumes."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        components = pixel_flux(attention_head_dim=32, axes_dims_rope=(4, 14, 14))
    diffusers.FluxPipeline(**components).save_pretrained(folder)
    return folder


def pixel_flux(**transformer: Any) -> dict[str, Any]:
    """The components of an untrained Flux of three blocks whose latents are pixels. `transformer` amends its config."""
    components = pipelines.flux(dev=False).components
    components["vae"] = transparent_vae()
    components["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    components["transformer"] = diffusers.FluxTransformer2DModel.from_config(
        components["transformer"].config,
        in_channels=4 * 3,
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=4,
        **transformer,
    )
    return components


@torch.no_grad()
def transparent_vae() -> Any:
    """A stock VAE whose latent is the picture itself, since training one would take longer than the whole demo.

    Its residual blocks are zero. Each colour travels as a pair x, -x, so faint that the final group norm's epsilon
    outweighs its variance and the norm is linear. SiLU(x) - SiLU(-x) is then x again.
    """
    vae = diffusers.AutoencoderKL(
        sample_size=SIDE,
        latent_channels=3,
        block_out_channels=(6,),
        norm_num_groups=1,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
        scaling_factor=2.0,
        shift_factor=0.0,
    )
    for parameter in vae.parameters():
        parameter.zero_()
    faint, pairs = 1e-5, torch.cat([torch.eye(3), -torch.eye(3)])
    for half in (vae.encoder, vae.decoder):
        half.conv_in.weight[:, :, 1, 1] = faint * pairs
        half.conv_norm_out.weight.fill_(half.conv_norm_out.eps**0.5 / faint)
        half.conv_out.weight[:3, :, 1, 1] = pairs.T
    vae.encoder.conv_out.bias[3:] = -20  # the logarithm of the latent's variance
    return vae
