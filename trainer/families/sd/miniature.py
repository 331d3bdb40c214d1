from typing import Any

import diffusers
import transformers

from ..miniature import (
    BETAS,
    CLIP_L,
    VAE,
    clip_config,
    randomised,
    unet,
    vae,
)
from ..tokenizers import clip_tokenizer

KINDS = ("sd", "sd2-v")
PUBLISHED = {
    "sd15": dict(
        unet=dict(sample_size=64, cross_attention_dim=768), vae=dict(VAE, sample_size=512), text_encoder=CLIP_L
    )
}


def miniature(kind: str) -> Any:
    if kind == "sd":
        scheduler = diffusers.PNDMScheduler(**BETAS, skip_prk_steps=True)
    else:
        scheduler = diffusers.DDIMScheduler(**BETAS, clip_sample=False, prediction_type="v_prediction")
    pipeline = diffusers.StableDiffusionPipeline(
        unet=unet(cross_attention_dim=16, use_linear_projection=kind != "sd"),
        scheduler=scheduler,
        vae=vae(scaling_factor=0.18215),
        text_encoder=transformers.CLIPTextModel(clip_config(16)),
        tokenizer=clip_tokenizer() if kind == "sd" else clip_tokenizer(pad_token="!"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return randomised(pipeline, kind)
