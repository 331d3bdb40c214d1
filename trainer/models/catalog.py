"""What is known about each family before any of its code is imported: one row of data each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ATTENTION = "to_q,to_k,to_v,to_out.0"
JOINT_ATTENTION = (
    "attn.to_q,attn.to_k,attn.to_v,attn.to_out.0,attn.add_q_proj,attn.add_k_proj,attn.add_v_proj,attn.to_add_out"
)


@dataclass(frozen=True)
class Row:
    family: str
    title: str
    pipeline_class: str
    denoiser: str
    denoiser_class: str
    text_encoders: tuple[str, ...]
    trainable_text_encoders: tuple[str, ...]
    packing: int
    """The side of the square of latent pixels that the pipeline packs into one token."""
    full_rate: float
    lora_rate: float
    defaults: Mapping[str, Any]
    distilled: Mapping[str, Any] = field(default_factory=dict)
    """What differs for the family's few-step model."""
    sibling_pipelines: tuple[str, ...] = ()
    """Pipelines that run the very same components, under whose name a model is sometimes saved."""

    @property
    def tokenizers(self) -> tuple[str, ...]:
        return tuple(tokenizer_of(encoder) for encoder in self.text_encoders)

    @property
    def networks(self) -> tuple[str, ...]:
        """The components that have weights."""
        return (self.denoiser, "vae", *self.text_encoders)

    @property
    def components(self) -> tuple[str, ...]:
        return (*self.networks, *self.tokenizers, "scheduler")


def tokenizer_of(encoder: str) -> str:
    return encoder.replace("text_encoder", "tokenizer")


ROWS = (
    Row(
        family="sd",
        title="Stable Diffusion 1.x and 2.x",
        pipeline_class="StableDiffusionPipeline",
        sibling_pipelines=("StableDiffusionImg2ImgPipeline",),
        denoiser="unet",
        denoiser_class="UNet2DConditionModel",
        text_encoders=("text_encoder",),
        trainable_text_encoders=("text_encoder",),
        packing=1,
        full_rate=2e-6,
        lora_rate=1e-4,
        defaults={
            "max_train_steps": 800,
            "adam_weight_decay": 1e-2,
            "num_inference_steps": 25,
            "validation_guidance_scale": 7.5,
            "lora_layers": ATTENTION,
        },
    ),
    Row(
        family="sdxl",
        title="SDXL",
        pipeline_class="StableDiffusionXLPipeline",
        sibling_pipelines=("StableDiffusionXLImg2ImgPipeline",),
        denoiser="unet",
        denoiser_class="UNet2DConditionModel",
        text_encoders=("text_encoder", "text_encoder_2"),
        trainable_text_encoders=("text_encoder", "text_encoder_2"),
        packing=1,
        full_rate=5e-6,
        lora_rate=1e-4,
        defaults={
            "max_train_steps": 500,
            "adam_weight_decay": 1e-4,
            "num_inference_steps": 25,
            "validation_guidance_scale": 5.0,
            "lora_layers": ATTENTION,
        },
    ),
    Row(
        family="sd3",
        title="Stable Diffusion 3 and 3.5",
        pipeline_class="StableDiffusion3Pipeline",
        sibling_pipelines=("StableDiffusion3Img2ImgPipeline",),
        denoiser="transformer",
        denoiser_class="SD3Transformer2DModel",
        text_encoders=("text_encoder", "text_encoder_2", "text_encoder_3"),
        trainable_text_encoders=("text_encoder", "text_encoder_2"),
        packing=1,
        full_rate=1e-5,
        lora_rate=4e-4,
        defaults={
            "max_train_steps": 500,
            "adam_weight_decay": 1e-4,
            "max_sequence_length": 256,
            "num_inference_steps": 28,
            "validation_guidance_scale": 7.0,
            "weighting_scheme": "logit_normal",
            "precondition_outputs": True,
            "lora_layers": JOINT_ATTENTION,
        },
    ),
    Row(
        family="flux",
        title="FLUX.1 dev and schnell",
        pipeline_class="FluxPipeline",
        sibling_pipelines=("FluxImg2ImgPipeline",),
        denoiser="transformer",
        denoiser_class="FluxTransformer2DModel",
        text_encoders=("text_encoder", "text_encoder_2"),
        trainable_text_encoders=("text_encoder",),
        packing=2,
        full_rate=1e-5,
        lora_rate=1e-4,
        defaults={
            "max_train_steps": 1000,
            "adam_weight_decay": 1e-4,
            "max_sequence_length": 512,
            "num_inference_steps": 28,
            "validation_guidance_scale": 3.5,
            "lora_layers": f"{JOINT_ATTENTION},ff.net.0.proj,ff.net.2,ff_context.net.0.proj,ff_context.net.2",
        },
        distilled={"max_sequence_length": 256, "num_inference_steps": 4, "validation_guidance_scale": 0.0},
    ),
    Row(
        family="flux2",
        title="FLUX.2 klein",
        pipeline_class="Flux2KleinPipeline",
        denoiser="transformer",
        denoiser_class="Flux2Transformer2DModel",
        text_encoders=("text_encoder",),
        trainable_text_encoders=(),
        packing=2,
        full_rate=1e-5,
        lora_rate=1e-4,
        defaults={
            "max_train_steps": 500,
            "adam_weight_decay": 1e-4,
            "max_sequence_length": 512,
            "num_inference_steps": 50,
            "validation_guidance_scale": 4.0,
            "lora_layers": f"{JOINT_ATTENTION},attn.to_qkv_mlp_proj",
        },
        distilled={"num_inference_steps": 4, "validation_guidance_scale": 1.0},
    ),
)

CATALOG = {row.family: row for row in ROWS}


def row_for(pipeline_class: str) -> Row | None:
    return next((row for row in ROWS if pipeline_class in (row.pipeline_class, *row.sibling_pipelines)), None)
