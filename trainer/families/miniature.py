"""Tiny, complete pipelines with random weights, made offline, and the parts that the families make theirs of."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from ..base.seeds import derive_seed
from . import NAMES
from .tokenizers import clip_tokenizer, qwen_tokenizer, t5_tokenizer

RESOLUTION = 32
LATENT_SIZE = 8
TOKENS = 64
LANGUAGE_MODEL: dict[str, Any] = dict(
    hidden_size=8, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1, head_dim=4
)

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}

# The published configs of networks that several families have, where they differ from their classes' defaults.
CLIP = dict(bos_token_id=0, eos_token_id=2, hidden_size=768, projection_dim=768, intermediate_size=3072)
CLIP_L = dict(CLIP, num_hidden_layers=12, num_attention_heads=12, hidden_act="quick_gelu")
CLIP_G = dict(CLIP, num_hidden_layers=32, num_attention_heads=20, hidden_act="gelu", intermediate_size=5120)
CLIP_G |= dict(hidden_size=1280, projection_dim=1280)
T5_XXL = dict(d_model=4096, d_ff=10240, d_kv=64, num_heads=64, num_layers=24, feed_forward_proj="gated-gelu")
QWEN3_4B: dict[str, Any] = dict(hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_key_value_heads=8)
QWEN3_4B |= dict(tie_word_embeddings=True, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
VAE = dict(sample_size=1024, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
VAE |= dict(down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4)
WIDE_VAE = dict(VAE, latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)


def modules() -> dict[str, ModuleType]:
    return {name: import_module(f".{name}.miniature", __package__) for name in NAMES}


def build(kind: str, folder: Path) -> Path:
    """Write the miniature of this kind, always with the same weights, as a diffusers folder."""
    module = next(module for module in modules().values() if kind in module.KINDS)
    with torch.random.fork_rng(devices=[]):
        module.miniature(kind).save_pretrained(str(folder))
    return Path(folder)


@torch.no_grad()
def randomised(pipeline: Any, kind: str) -> Any:
    """Unlike the libraries' initialisers, leave nothing at zero or one, where it would hide a tensor that is lost."""
    for component, network in pipeline.components.items():
        if isinstance(network, nn.Module):
            _randomise(network, torch.Generator().manual_seed(derive_seed(0, kind, component)))
    pipeline.vae.quant_conv.bias.chunk(2)[1].sub_(6)  # as when trained, the picture decides far more than the draw
    return pipeline


def _randomise(module: nn.Module, generator: torch.Generator) -> None:
    for name, parameter in module.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5, generator=generator)
        else:
            parameter.normal_(mean=0.0 if name.endswith("bias") else 1.0, std=0.1, generator=generator)
    stored = module.state_dict()
    for name, buffer in module.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer += 0.5 * torch.rand(buffer.shape, generator=generator)


def unet(**config: Any) -> diffusers.UNet2DConditionModel:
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


def vae(architecture: Any = diffusers.AutoencoderKL, **config: Any) -> Any:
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


def clip_config(width: int, layers: int = 2) -> transformers.CLIPTextConfig:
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


def t5(width: int) -> transformers.T5EncoderModel:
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


def qwen3(layers: int) -> transformers.Qwen3ForCausalLM:
    config = dict(LANGUAGE_MODEL, vocab_size=len(qwen_tokenizer()), num_hidden_layers=layers, tie_word_embeddings=True)
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config))
