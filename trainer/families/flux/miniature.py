from typing import Any

import diffusers
import transformers

from ..miniature import (
    CLIP_L,
    T5_XXL,
    TOKENS,
    WIDE_VAE,
    clip_config,
    randomised,
    t5,
    vae,
)
from ..tokenizers import clip_tokenizer, t5_tokenizer

KINDS = ("flux", "flux-schnell")
PUBLISHED = {
    "flux": dict(
        transformer=dict(num_layers=19, num_single_layers=38, guidance_embeds=True),
        vae=dict(WIDE_VAE, scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=CLIP_L,
        text_encoder_2=T5_XXL,
    )
}


def miniature(kind: str) -> Any:
    return randomised(untrained(dev=kind == "flux"), kind)


def untrained(*, dev: bool) -> Any:
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            axes_dims_rope=(4, 6, 6),
            joint_attention_dim=24,
            pooled_projection_dim=16,
            guidance_embeds=dev,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev),
        vae=vae(scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=transformers.CLIPTextModel(clip_config(16)),
        tokenizer=clip_tokenizer(),
        text_encoder_2=t5(24),
        tokenizer_2=t5_tokenizer(TOKENS),
    )
