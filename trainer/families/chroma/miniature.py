from typing import Any

import diffusers

from ..miniature import T5_XXL, TOKENS, WIDE_VAE, randomised, t5, vae
from ..tokenizers import t5_tokenizer

KINDS = ("chroma",)
PUBLISHED = {
    "chroma": dict(transformer={}, vae=dict(WIDE_VAE, scaling_factor=0.3611, shift_factor=0.1159), text_encoder=T5_XXL)
}


def miniature(kind: str) -> Any:
    pipeline = diffusers.ChromaPipeline(
        transformer=diffusers.ChromaTransformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            axes_dims_rope=(4, 6, 6),
            joint_attention_dim=24,
            approximator_hidden_dim=32,
            approximator_layers=2,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae(scaling_factor=2.5, shift_factor=0.1159),  # which brings its latents to a deviation near 1
        text_encoder=t5(24),
        tokenizer=t5_tokenizer(TOKENS),
    )
    return randomised(pipeline, kind)
