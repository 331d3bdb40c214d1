"""Full-size pipelines with random weights: the real models' time and memory, with nothing to download.

python -m benchmarks.architectures flux /scratch/flux --device cuda
"""

# ruff: noqa: C408  (configs read best as keywords)

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from trainer.miniatures import clip_tokenizer, qwen_tokenizer, t5_tokenizer
from trainer.models.headers import TensorFile
from trainer.seeds import derive_seed

SHARD_BYTES = 4 << 30
STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}


@dataclass(frozen=True)
class Network:
    architecture: Any
    config: dict[str, Any]
    """As published."""
    shrunk: dict[str, Any] = field(default_factory=dict)
    """What differs in the toy."""

    def but(self, architecture: Any = None, **config: Any) -> "Network":
        return Network(architecture or self.architecture, self.config | config, self.shrunk)


def _clip(width: int, layers: int) -> dict[str, int]:
    heads = max(2, width // 64)
    return dict(
        hidden_size=width,
        projection_dim=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
    )


CLIP_L = Network(
    transformers.CLIPTextModel,
    dict(_clip(768, 12), hidden_act="quick_gelu", bos_token_id=0, eos_token_id=2),
    _clip(16, 2),
)
CLIP_G = Network(
    transformers.CLIPTextModelWithProjection,
    dict(_clip(1280, 32), hidden_act="gelu", bos_token_id=0, eos_token_id=2),
    _clip(32, 2),
)
T5_XXL = Network(
    transformers.T5EncoderModel,
    dict(d_model=4096, d_ff=10240, d_kv=64, num_heads=64, num_layers=24, feed_forward_proj="gated-gelu"),
    dict(d_model=64, d_ff=64, d_kv=8, num_heads=2, num_layers=2, vocab_size=512),
)
QWEN3_4B = Network(
    transformers.Qwen3ForCausalLM,
    dict(
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
    ),
    dict(
        hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1, head_dim=8, vocab_size=512
    ),
)
VAE = Network(
    diffusers.AutoencoderKL,
    dict(
        sample_size=1024,
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    ),
    dict(block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=2),
)
WIDE_VAE = VAE.but(latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)
SMALL_FLUX = dict(num_layers=2, num_single_layers=2, num_attention_heads=1)

ARCHITECTURES: dict[str, dict[str, Network]] = {
    "sd15": {
        "unet": Network(
            diffusers.UNet2DConditionModel,
            dict(sample_size=64, block_out_channels=(320, 640, 1280, 1280), cross_attention_dim=768),
            dict(block_out_channels=(16, 16, 32, 32), cross_attention_dim=16, norm_num_groups=4),
        ),
        "vae": VAE.but(sample_size=512, scaling_factor=0.18215),
        "text_encoder": CLIP_L,
    },
    "sdxl": {
        "unet": Network(
            diffusers.UNet2DConditionModel,
            dict(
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
            ),
            dict(
                block_out_channels=(16, 16, 32),
                transformer_layers_per_block=(1, 1, 2),
                attention_head_dim=2,
                cross_attention_dim=16 + 32,
                projection_class_embeddings_input_dim=32 + 6 * 256,
                norm_num_groups=4,
            ),
        ),
        "vae": VAE.but(scaling_factor=0.13025),
        "text_encoder": CLIP_L,
        "text_encoder_2": CLIP_G,
    },
    "sd35": {
        "transformer": Network(
            diffusers.SD3Transformer2DModel,
            dict(
                num_layers=24,
                dual_attention_layers=tuple(range(13)),
                num_attention_heads=24,
                caption_projection_dim=1536,
                pos_embed_max_size=384,
                qk_norm="rms_norm",
            ),
            dict(
                num_layers=3,
                dual_attention_layers=(0,),
                num_attention_heads=1,
                caption_projection_dim=64,
                joint_attention_dim=64,
                pooled_projection_dim=16 + 32,
                pos_embed_max_size=64,
            ),
        ),
        "vae": WIDE_VAE.but(scaling_factor=1.5305, shift_factor=0.0609),
        "text_encoder": CLIP_L.but(transformers.CLIPTextModelWithProjection),
        "text_encoder_2": CLIP_G,
        "text_encoder_3": T5_XXL,
    },
    "flux": {
        "transformer": Network(
            diffusers.FluxTransformer2DModel,
            dict(num_layers=19, num_single_layers=38, num_attention_heads=24, guidance_embeds=True),
            dict(SMALL_FLUX, joint_attention_dim=64, pooled_projection_dim=16),
        ),
        "vae": WIDE_VAE.but(scaling_factor=0.3611, shift_factor=0.1159),
        "text_encoder": CLIP_L,
        "text_encoder_2": T5_XXL,
    },
    "flux2-klein": {
        "transformer": Network(
            diffusers.Flux2Transformer2DModel,
            dict(
                num_layers=5,
                num_single_layers=20,
                num_attention_heads=24,
                joint_attention_dim=7680,
                guidance_embeds=False,
            ),
            dict(SMALL_FLUX, joint_attention_dim=3 * 16),
        ),
        "vae": VAE.but(diffusers.AutoencoderKLFlux2, latent_channels=32),
        "text_encoder": QWEN3_4B,
    },
}


def empty(kind: str, component: str, *, shrink: bool = False, **changes: Any) -> nn.Module:
    """One network of a pipeline, on the meta device."""
    network = ARCHITECTURES[kind][component]
    config = network.config | changes | (network.shrunk if shrink else {})
    with torch.device("meta"):
        if issubclass(network.architecture, diffusers.ModelMixin):
            return network.architecture(**config)
        return network.architecture(network.architecture.config_class(**config))


def write(kind: str, folder: Path | str, device: torch.device | str, *, shrink: bool = False, **denoiser: Any) -> Path:
    """Write a diffusers folder, drawing its weights on `device` one tensor at a time. `shrink` makes it a toy.

    On the meta device the files are sparse: their headers are true, which is all that `plan` reads. `denoiser`
    amends that network's config.
    """
    folder = Path(folder)
    dtype = torch.float32 if kind == "sd15" else torch.bfloat16
    networks = {
        component: empty(kind, component, shrink=shrink, **({} if index else denoiser)).to(dtype)
        for index, component in enumerate(ARCHITECTURES[kind])
    }
    shards: dict[Path, dict[str, Tensor]] = {}
    for component, network in networks.items():
        shards |= _lay_out(network, folder / component)
    with ThreadPoolExecutor(max_workers=8) as pool:  # one writer cannot keep a fast disk busy
        list(pool.map(lambda file: _write_shard(file, shards[file], device), shards))

    pipeline = _pipeline(kind, networks)
    for name, component in pipeline.components.items():
        if component is not None and name not in networks:
            component.save_pretrained(folder / name)
    pipeline.save_config(folder)
    return folder


def _pipeline(kind: str, networks: dict[str, nn.Module]) -> diffusers.DiffusionPipeline:
    betas = dict(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1)
    flow = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=kind != "sd35")
    clips = dict(tokenizer=clip_tokenizer(), tokenizer_2=clip_tokenizer(pad_token="!"))
    match kind:
        case "sd15":
            return diffusers.StableDiffusionPipeline(
                **networks,
                scheduler=diffusers.PNDMScheduler(**betas, skip_prk_steps=True),
                tokenizer=clip_tokenizer(),
                safety_checker=None,
                feature_extractor=None,
                requires_safety_checker=False,
            )
        case "sdxl":
            euler = diffusers.EulerDiscreteScheduler(**betas, timestep_spacing="leading")
            return diffusers.StableDiffusionXLPipeline(**networks, **clips, scheduler=euler, add_watermarker=False)
        case "sd35":
            return diffusers.StableDiffusion3Pipeline(**networks, **clips, scheduler=flow, tokenizer_3=t5_tokenizer())
        case "flux":
            return diffusers.FluxPipeline(
                **networks, scheduler=flow, tokenizer=clip_tokenizer(), tokenizer_2=t5_tokenizer()
            )
        case _:
            return diffusers.Flux2KleinPipeline(**networks, scheduler=flow, tokenizer=qwen_tokenizer())


def _lay_out(network: Any, folder: Path) -> dict[Path, dict[str, Tensor]]:
    """Write a network's config and index, and say which of its (still empty) tensors go into which file."""
    if isinstance(network, diffusers.ModelMixin):
        stem = "diffusion_pytorch_model"
        network.save_config(folder)
    else:
        stem = "model"
        network.config.update({"architectures": [type(network).__name__], "dtype": network.dtype})
        network.config.save_pretrained(folder)

    untied = dict(network.named_parameters()) | dict(network.named_buffers())
    tensors = {name: tensor for name, tensor in network.state_dict().items() if name in untied}
    if isinstance(network, transformers.CLIPTextModel):  # the published files keep a level that the class has lost
        tensors = {"text_model." + name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}

    size = sum(tensor.nbytes for tensor in tensors.values())
    if size <= SHARD_BYTES:
        return {folder / f"{stem}.safetensors": tensors}
    parts: dict[int, dict[str, Tensor]] = {}
    start = 0
    for name, tensor in tensors.items():
        parts.setdefault(start // SHARD_BYTES, {})[name] = tensor
        start += tensor.nbytes
    shards = {
        folder / f"{stem}-{number:05}-of-{len(parts):05}.safetensors": part
        for number, part in enumerate(parts.values(), start=1)
    }
    weight_map = {name: file.name for file, shard in shards.items() for name in shard}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return shards


def _write_shard(file: Path, tensors: dict[str, Tensor], device: torch.device | str) -> None:
    shapes = {name: (STORED_AS[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}
    shard = TensorFile(file, shapes)
    if device == "meta":
        os.truncate(file, file.stat().st_size + sum(tensor.nbytes for tensor in tensors.values()))
        return
    generator = torch.Generator(device).manual_seed(derive_seed(0, file.parent.name, file.name))
    for name, like in tensors.items():
        # Small matrices, norms at 1 and biases at 0 keep even the deepest of these models finite.
        tensor = torch.empty_like(like, device=device)
        if tensor.ndim > 1:
            tensor.normal_(std=0.5 * tensor[0].numel() ** -0.5, generator=generator)
        else:
            tensor.fill_(int(name.endswith(("weight", "running_var"))))
        shard.write(name, [tensor.flatten().view(torch.uint8).cpu().numpy().data])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=ARCHITECTURES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shrink", action="store_true", help="write a toy of the same shape, to rehearse on a CPU")
    write(**vars(parser.parse_args()))
