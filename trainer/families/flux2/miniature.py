from typing import Any

import diffusers

from ..miniature import (
    QWEN3_4B,
    TOKENS,
    VAE,
    qwen3,
    randomised,
    vae,
)
from ..tokenizers import qwen_tokenizer

KINDS = ("flux2",)
KLEIN_4B = dict(num_layers=5, num_single_layers=20, num_attention_heads=24, joint_attention_dim=7680)
PUBLISHED = {
    "flux2-klein": dict(
        transformer=dict(KLEIN_4B, guidance_embeds=False), vae=dict(VAE, latent_channels=32), text_encoder=QWEN3_4B
    )
}


def miniature(kind: str) -> Any:
    pipeline = diffusers.Flux2KleinPipeline(
        transformer=diffusers.Flux2Transformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            axes_dims_rope=(4, 4, 4, 4),
            joint_attention_dim=3 * 8,
            guidance_embeds=False,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=vae(diffusers.AutoencoderKLFlux2),
        text_encoder=qwen3(layers=28),  # the pipeline reads layers 9, 18 and 27
        tokenizer=qwen_tokenizer(TOKENS),
    )
    return randomised(pipeline, kind)
