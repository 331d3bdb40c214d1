"""A Flux small enough to learn a subject from nothing on two cores: the real classes, at 40 px."""

import math
from pathlib import Path
from typing import Any

import diffusers
import torch

from .linear_vae import halving_vae, transparent_vae
from .miniature import untrained

SIDE = 40
# A pair of a head's channels, and a phase. With each token, pair 0 turns by a radian and pair 1 by a tenth of one.
WAVES = [(0, quarter * math.pi / 2) for quarter in range(4)] + [(1, 0.5 + math.pi / 2), (1, 0.5 - math.pi / 2)]


def write_base(folder: Path) -> Path:
    """Always the same weights, so that an interrupted demo resumes."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        components = pixel_flux(
            in_channels=4 * 12, num_attention_heads=2 * len(WAVES), attention_head_dim=16, axes_dims_rope=(0, 8, 8)
        )
        components["vae"] = halving_vae(SIDE)
        components["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
        _start_as_identity(components["transformer"])
        _tell_positions(components["transformer"].transformer_blocks[0])
    diffusers.FluxPipeline(**components).save_pretrained(folder)
    return folder


def pixel_flux(**transformer: Any) -> dict[str, Any]:
    """The components of an untrained Flux of three blocks whose latents are pixels. `transformer` amends its config."""
    components = untrained(dev=False).components
    components["vae"] = transparent_vae()
    components["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    shape = {"in_channels": 4 * 3, "num_layers": 1, "num_single_layers": 2, "num_attention_heads": 4}
    components["transformer"] = diffusers.FluxTransformer2DModel.from_config(
        components["transformer"].config, **shape | transformer
    )
    return components


def _start_as_identity(transformer: Any) -> None:
    """Pass the noise through, as the velocity must, and read only the slow waves of the timestep's embedding."""
    for name, parameter in transformer.named_parameters():
        if "norm" in name and ".linear." in name:
            parameter.zero_()
    # In double precision, so that no machine's rounding reaches the weights.
    q, r = torch.linalg.qr(torch.randn_like(transformer.x_embedder.weight).double())
    basis = q * r.diagonal().sign()
    transformer.x_embedder.weight.copy_(basis * 0.3)
    transformer.proj_out.weight.copy_(basis.T / 0.3)
    transformer.x_embedder.bias.zero_()
    transformer.time_text_embed.timestep_embedder.linear_1.weight.unflatten(1, (2, -1))[..., :70] = 0


def _tell_positions(block: Any) -> None:
    """Give every token its row and column, which rotary positions, being relative, are slow to teach.

    The prompt sits at the origin. With a constant query and key, the attention that a head pays to it is a wave
    along one axis of the picture, and the head adds its constant value in that measure.
    """
    attention = block.attn
    for layer in (attention.to_q, attention.to_v, attention.add_k_proj, attention.add_v_proj):
        layer.weight.zero_()
        layer.bias.zero_()
    attention.norm_k.weight.zero_()

    shape = (len(WAVES), 2, 2, 4, 2)  # a head for each wave and axis; in a head, four pairs for each axis
    queries, keys = attention.to_q.bias.view(shape), attention.add_k_proj.bias.view(shape)
    for wave, (pair, phase) in enumerate(WAVES):
        for axis in range(2):
            queries[wave, axis, axis, pair] = 10 * torch.tensor([1, 0])
            keys[wave, axis, axis, pair] = 10 * torch.tensor([math.cos(phase), math.sin(phase)])
    attention.norm_added_k.weight.copy_(torch.tensor([1.5, 1.5, 3.75, 3.75]).repeat(4))  # how sharp each wave is

    values, out = attention.add_v_proj.bias.normal_(std=3), attention.to_out[0]
    out.bias.copy_(out.weight.double() @ values.double() / -4)  # so that the sum is about zero on average
    block.norm1.linear.bias.view(6, -1)[2] = 1  # the attention's gate
