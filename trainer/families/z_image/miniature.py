from typing import Any

import diffusers

from ..miniature import QWEN3_4B, TOKENS, WIDE_VAE, qwen3, randomised, vae
from ..tokenizers import qwen_tokenizer

KINDS = ("z-image", "z-image-turbo")
PUBLISHED = {
    "z-image": dict(
        transformer=dict(axes_lens=[1536, 512, 512]),
        vae=dict(WIDE_VAE, scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=QWEN3_4B,
    )
}


def miniature(kind: str) -> Any:
    pipeline = diffusers.ZImagePipeline(
        transformer=diffusers.ZImageTransformer2DModel(
            in_channels=4,
            dim=32,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=8,
            axes_dims=[4, 6, 6],
            axes_lens=[576, 32, 32],
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0 if kind == "z-image" else 3.0),
        vae=vae(scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=qwen3(layers=3).model,
        tokenizer=qwen_tokenizer(TOKENS),
    )
    return randomised(pipeline, kind)
