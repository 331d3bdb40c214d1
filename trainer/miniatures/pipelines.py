"""Each family's architecture at a size that trains in milliseconds, with the real constants and every kind of block."""

from typing import Any

import diffusers
import transformers

from .tokenizers import clip_tokenizer, t5_tokenizer

RESOLUTION = 32
LATENT_SIZE = 8
TOKENS = 64

_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def flux(*, dev: bool) -> diffusers.DiffusionPipeline:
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
        vae=_vae(scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=transformers.CLIPTextModel(_clip_config(16)),
        tokenizer=clip_tokenizer(),
        text_encoder_2=_t5(24),
        tokenizer_2=t5_tokenizer(TOKENS),
    )


def sd(*, version: int) -> diffusers.DiffusionPipeline:
    if version == 1:
        scheduler = diffusers.PNDMScheduler(**_BETAS, skip_prk_steps=True)
    else:
        scheduler = diffusers.DDIMScheduler(**_BETAS, clip_sample=False, prediction_type="v_prediction")
    return diffusers.StableDiffusionPipeline(
        unet=_unet(cross_attention_dim=16, use_linear_projection=version == 2),
        scheduler=scheduler,
        vae=_vae(scaling_factor=0.18215),
        text_encoder=transformers.CLIPTextModel(_clip_config(16)),
        tokenizer=clip_tokenizer() if version == 1 else clip_tokenizer(pad_token="!"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _unet(**config: Any) -> diffusers.UNet2DConditionModel:
    return diffusers.UNet2DConditionModel(
        sample_size=LATENT_SIZE,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=2,
        norm_num_groups=4,
        **config,
    )


def _vae(architecture: Any = diffusers.AutoencoderKL, **config: Any) -> Any:
    return architecture(
        sample_size=RESOLUTION,
        latent_channels=4,
        block_out_channels=(8, 8, 8),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        layers_per_block=1,
        norm_num_groups=2,
        **config,
    )


def _clip_config(width: int, layers: int = 2) -> transformers.CLIPTextConfig:
    tokenizer = clip_tokenizer()
    return transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=width,
        projection_dim=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
    )


def _t5(width: int) -> transformers.T5EncoderModel:
    config = transformers.T5Config(
        vocab_size=len(t5_tokenizer()),
        d_model=width,
        d_ff=2 * width,
        d_kv=4,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config)
