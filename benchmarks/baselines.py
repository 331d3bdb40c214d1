"""What we are measured against: diffusers' scripts as they are, and Flux's bare step under stock ZeRO-3 and FSDP2."""

import math
import os
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from torch import Tensor, nn

from trainer.engine.kernels import choose_kernels
from trainer.engine.ops import forbid_compiling

from .one_of_many import pretend
from .peers import Clock, randomised


def script(path: Path, flags: list[str], steps: int, to_the_end: bool) -> dict[str, Any]:
    """Each step of these scripts ends by logging its loss, which it has just waited for."""
    clock, log = Clock(math.inf if to_the_end else steps), accelerate.Accelerator.log

    def timed_log(accelerator: Any, values: dict[str, float], **options: Any) -> None:
        log(accelerator, values, **options)
        clock.tick(values["loss"])

    accelerate.Accelerator.log = timed_log
    if path.stem.endswith("flux"):
        torch.backends.cuda.enable_cudnn_sdp(False)  # with it the script crashes on Hopper
    return clock.run(path, [*flags, "--max_train_steps", str(steps)])


def compiled_script(path: Path, flags: list[str], steps: int) -> dict[str, Any]:
    """The Flux script with its blocks compiled. Its two large networks are drawn on the GPU, not read."""

    def flux(model: str, **_: Any) -> nn.Module:
        with torch.device("meta"):
            network = _flux(Path(model))
        network.compile_repeated_blocks(dynamic=False)  # traced at the first step, so with the script's adapters
        return randomised(network, torch.bfloat16)

    def t5(model: str, subfolder: str, **_: Any) -> nn.Module:
        with torch.device("meta"):
            network = transformers.T5EncoderModel(transformers.T5Config.from_pretrained(model, subfolder=subfolder))
        return randomised(network, torch.bfloat16).eval()

    sys.modules.setdefault("deepspeed", None)  # or accelerate would take seconds to import it, for nothing
    diffusers.FluxTransformer2DModel.from_pretrained = flux
    transformers.T5EncoderModel.from_pretrained = t5
    result = script(path, flags, steps, to_the_end=False)
    if not (graphs := torch._dynamo.utils.counters["stats"]["unique_graphs"]):
        raise RuntimeError("no block was compiled")
    return result | {"compiled_graphs": graphs}


def sdxl_job(path: Path, flags: list[str], steps: int, side: int, denoising_steps: int) -> dict[str, Any]:
    """The SDXL script to its end. It has no flags for its pictures, most of which would take 50 steps."""
    call, pictures = diffusers.StableDiffusionXLPipeline.__call__, []

    def counted(*arguments: Any, **options: Any) -> Any:
        drawn = call(*arguments, **options | {"num_inference_steps": denoising_steps, "height": side, "width": side})
        pictures.append(len(drawn.images))
        return drawn

    diffusers.StableDiffusionXLPipeline.__call__ = counted
    return script(path, flags, steps, to_the_end=True) | {"pictures": sum(pictures)}


def picture(model: Path, lora: Path) -> dict[str, Any]:
    """The stock pipeline's second picture under a LoRA. Like ours, it has its prompt encoded already."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    unused = {"text_encoder": None, "text_encoder_2": None}
    pipeline = diffusers.FluxPipeline.from_pretrained(model, torch_dtype=torch.bfloat16, **unused).to(device)
    pipeline.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    config, like = pipeline.transformer.config, {"device": device, "dtype": torch.bfloat16}
    text = {
        "prompt_embeds": torch.randn(1, 512, config.joint_attention_dim, **like),
        "pooled_prompt_embeds": torch.randn(1, config.pooled_projection_dim, **like),
    }
    for steps in (2, 28):
        began = time.perf_counter()
        pipeline(**text, num_inference_steps=steps)
    return {"seconds": time.perf_counter() - began}


def zero3(model: Path, ranks: int, steps: int, side: int) -> dict[str, Any]:
    """DeepSpeed's defaults and fused Adam, with the recompute that it needs to fit."""
    if not torch.cuda.is_available():
        forbid_compiling()  # in a rehearsal it would build its shared-memory collectives, and wait for real ranks
    import deepspeed

    device = pretend(ranks).device
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "overlap_comm": True},
    }
    torch.backends.cuda.enable_cudnn_sdp(False)
    with deepspeed.zero.Init(config_dict_or_path=config):
        flux = _flux(model)
    flux.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW(flux.parameters(), 1e-5, fused=True)
    engine, *_ = deepspeed.initialize(model=flux, optimizer=optimizer, config=config)

    def step() -> Tensor:
        engine.backward(_loss(engine, flux.config, side, device))
        engine.step()
        return torch.as_tensor(engine.get_global_grad_norm())

    return timed(step, steps)


def fsdp2(model: Path, ranks: int, steps: int, side: int) -> dict[str, Any]:
    """At its best: compiled blocks, cuDNN's attention with our fix, no recompute, fused Adam."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    device = pretend(ranks).device
    choose_kernels(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parent, allow_tf32=True)
    with torch.device("meta"):
        flux = _flux(model)
    options = {"mesh": init_device_mesh(device.type, (ranks,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    for block in (*flux.transformer_blocks, *flux.single_transformer_blocks):
        block.forward = torch.compile(block.forward, dynamic=False, disable=device.type == "cpu")
        fully_shard(block, **options)
    fully_shard(flux, **options).to_empty(device=device)
    for parameter in flux.parameters():
        parameter.detach().to_local().normal_(std=0.5 / parameter.shape[-1] ** 0.5)
    optimizer = torch.optim.AdamW(flux.parameters(), 1e-5, fused=True)

    def step() -> Tensor:
        _loss(flux, flux.config, side, device).backward()
        norm = nn.utils.clip_grad_norm_(flux.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm.to_local()

    return timed(step, steps)


def _flux(model: Path) -> Any:
    return diffusers.FluxTransformer2DModel.from_config(
        diffusers.FluxTransformer2DModel.load_config(model / "transformer")
    )


def _loss(flux: Any, config: Any, side: int, device: torch.device) -> Tensor:
    def random(*shape: int) -> Tensor:
        return torch.rand(shape, device=device, dtype=torch.bfloat16)

    tokens = (side // 16) ** 2
    noisy = random(1, tokens, config.in_channels)
    text = random(1, 512, config.joint_attention_dim), random(1, config.pooled_projection_dim)
    (prediction,) = flux(noisy, *text, random(1), random(tokens, 3), random(512, 3), random(1), return_dict=False)
    return (prediction.float() - noisy).square().mean()


def timed(step: Callable[[], Tensor], steps: int) -> dict[str, Any]:
    ends = [time.perf_counter()]
    for _ in range(steps):
        if not step().isfinite():
            raise RuntimeError("the gradient is not finite, so the step was skipped")
        ends.append(time.perf_counter())
    return {"step_seconds": [end - start for start, end in pairwise(ends)]}
