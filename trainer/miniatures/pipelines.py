"""Each family's architecture at a size that trains in milliseconds, with the real constants and every kind of block."""

from typing import Any

import diffusers
import transformers

from .tokenizers import clip_tokenizer, qwen_tokenizer, t5_tokenizer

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


def flux2() -> diffusers.DiffusionPipeline:
    tokenizer = qwen_tokenizer(TOKENS)
    qwen = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=28,  # the pipeline reads layers 9, 18 and 27
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=4,
        tie_word_embeddings=True,
    )
    return diffusers.Flux2KleinPipeline(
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
        vae=_vae(diffusers.AutoencoderKLFlux2),
        text_encoder=transformers.Qwen3ForCausalLM(qwen),
        tokenizer=tokenizer,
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


def sdxl() -> diffusers.DiffusionPipeline:
    return diffusers.StableDiffusionXLPipeline(
        unet=_unet(
            cross_attention_dim=16 + 24,
            use_linear_projection=True,
            transformer_layers_per_block=(1, 2),
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=24 + 6 * 8,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(**_BETAS, timestep_spacing="leading"),
        vae=_vae(scaling_factor=0.13025),
        text_encoder=transformers.CLIPTextModel(_clip_config(16, layers=3)),
        tokenizer=clip_tokenizer(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(_clip_config(24)),
        tokenizer_2=clip_tokenizer(pad_token="!"),
        add_watermarker=False,
    )


def sd3() -> diffusers.DiffusionPipeline:
    return diffusers.StableDiffusion3Pipeline(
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
        vae=_vae(scaling_factor=1.5305, shift_factor=0.0609),
        text_encoder=transformers.CLIPTextModelWithProjection(_clip_config(16)),
        tokenizer=clip_tokenizer(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(_clip_config(24)),
        tokenizer_2=clip_tokenizer(pad_token="!"),
        text_encoder_3=_t5(48),
        tokenizer_3=t5_tokenizer(TOKENS),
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
