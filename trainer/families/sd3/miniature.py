from typing import Any

import diffusers
import transformers

from ..miniature import (
    CLIP_G,
    CLIP_L,
    LATENT_SIZE,
    T5_XXL,
    TOKENS,
    WIDE_VAE,
    clip_config,
    randomised,
    t5,
    vae,
)
from ..tokenizers import clip_tokenizer, t5_tokenizer

KINDS = ("sd3",)
MEDIUM = dict(num_layers=24, num_attention_heads=24, caption_projection_dim=1536, pos_embed_max_size=384)
PUBLISHED = {
    "sd35": dict(
        transformer=dict(MEDIUM, dual_attention_layers=tuple(range(13)), qk_norm="rms_norm"),
        vae=dict(WIDE_VAE, scaling_factor=1.5305, shift_factor=0.0609),
        text_encoder=CLIP_L,
        text_encoder_2=CLIP_G,
        text_encoder_3=T5_XXL,
    )
}


def miniature(kind: str) -> Any:
    pipeline = diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=LATENT_SIZE,
            in_channels=4,
            out_channels=4,
            num_layers=4,
            dual_attention_layers=(0, 1),
            qk_norm="rms_norm",
            num_attention_heads=2,
            attention_head_dim=12,
            caption_projection_dim=24,
            joint_attention_dim=48,
            pooled_projection_dim=16 + 24,
            pos_embed_max_size=16,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae(scaling_factor=1.5305, shift_factor=0.0609),
        text_encoder=transformers.CLIPTextModelWithProjection(clip_config(16)),
        tokenizer=clip_tokenizer(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip_config(24)),
        tokenizer_2=clip_tokenizer(pad_token="!"),
        text_encoder_3=t5(48),
        tokenizer_3=t5_tokenizer(TOKENS),
    )
    return randomised(pipeline, kind)
