from typing import Any

import diffusers
import transformers

from ..miniature import (
    BETAS,
    CLIP_G,
    CLIP_L,
    VAE,
    clip_config,
    randomised,
    unet,
    vae,
)
from ..tokenizers import clip_tokenizer

KINDS = ("sdxl",)
UNET = dict(
    sample_size=128,
    block_out_channels=(320, 640, 1280),
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    transformer_layers_per_block=(1, 2, 10),
    attention_head_dim=(5, 10, 20),
    cross_attention_dim=2048,
    use_linear_projection=True,
    addition_embed_type="text_time",
    addition_time_embed_dim=256,
    projection_class_embeddings_input_dim=2816,
)
PUBLISHED = {"sdxl": dict(unet=UNET, vae=dict(VAE, scaling_factor=0.13025), text_encoder=CLIP_L, text_encoder_2=CLIP_G)}


def miniature(kind: str) -> Any:
    pipeline = diffusers.StableDiffusionXLPipeline(
        unet=unet(
            cross_attention_dim=16 + 24,
            use_linear_projection=True,
            transformer_layers_per_block=(1, 2),
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=24 + 6 * 8,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="leading"),
        vae=vae(scaling_factor=0.13025),
        text_encoder=transformers.CLIPTextModel(clip_config(16, layers=3)),
        tokenizer=clip_tokenizer(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip_config(24)),
        tokenizer_2=clip_tokenizer(pad_token="!"),
        add_watermarker=False,
    )
    randomised(pipeline, kind)
    # The fault of the real VAE: activations beyond fp16's range, just before a norm brings them back.
    for block in (pipeline.vae.encoder.mid_block, pipeline.vae.decoder.up_blocks[-1]):
        block.resnets[-1].conv2.weight.data *= 1e5
    return pipeline
