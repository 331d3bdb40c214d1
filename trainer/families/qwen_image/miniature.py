from typing import Any

import diffusers
import transformers

from ..miniature import LANGUAGE_MODEL, RESOLUTION, TOKENS, randomised
from ..tokenizers import template_tokenizer
from .model import CLOSING, OPENING

KINDS = ("qwen-image",)
QWEN_7B = dict(hidden_size=3584, intermediate_size=18944, num_hidden_layers=28, num_attention_heads=28)
ROTARY = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
PUBLISHED: dict[str, dict[str, dict[str, Any]]] = {
    "qwen-image": dict(
        transformer={},
        vae={},
        text_encoder=dict(
            text_config=dict(QWEN_7B, num_key_value_heads=4, rms_norm_eps=1e-6, rope_parameters=ROTARY),
            vision_config=dict(hidden_size=1280),
        ),
    )
}


def film_vae() -> Any:
    vae: Any = diffusers.AutoencoderKLQwenImage(
        base_dim=4,
        z_dim=4,
        dim_mult=[2, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[False, True],
        latents_mean=[-0.7, 0.1, 0.9, -0.2],
        latents_std=[2.8, 1.4, 0.8, 1.2],
    )
    vae.register_to_config(sample_size=RESOLUTION)
    return vae


def miniature(kind: str) -> Any:
    return randomised(untrained(template_tokenizer(OPENING + CLOSING, TOKENS)), kind)


def untrained(tokenizer: Any, **token_ids: Any) -> Any:
    text = dict(LANGUAGE_MODEL, hidden_size=16, head_dim=8, num_hidden_layers=2, vocab_size=len(tokenizer))
    config = transformers.Qwen2_5_VLConfig(
        text_config=dict(
            text, bos_token_id=None, eos_token_id=None, rope_parameters=ROTARY | {"mrope_section": [2, 1, 1]}
        ),
        vision_config=dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=16),
        **token_ids,
    )
    return diffusers.QwenImagePipeline(
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            axes_dims_rope=(4, 6, 6),
            joint_attention_dim=16,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9
        ),
        vae=film_vae(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer,
    )
