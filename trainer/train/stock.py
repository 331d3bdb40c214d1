"""Pictures from an export, made as its users will make them: by the stock pipeline, in one process."""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..base.errors import BadInput
from ..config import Settings
from ..engine.graphs import Graphed
from ..engine.kernels import can_fuse
from ..families.model import family_for
from ..models import Model
from ..models.loading import load_pipeline
from ..plan.memory import GIB, RUNTIME
from ..plan.workload import DECODING
from .encoders import Encoder
from .memory import limit_gpu

ROOM_FOR_WEIGHTS = 0.8  # of the GPU's free memory
ADAPTER = "default"


def _pipeline(model: Model, lora_file: Path | None, settings: Settings, pixels: int) -> Any:
    """On a GPU that holds it all, with training's loader and kernels. A smaller one takes a part at a time."""
    if not torch.cuda.is_available():
        return _with_lora(load_pipeline(model), lora_file)
    device = torch.device("cuda")
    limit_gpu(device, settings.gpu_memory, RUNTIME)
    free = min(torch.cuda.mem_get_info()[0], (settings.gpu_memory or math.inf) * GIB - RUNTIME)
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if offload := _offloading(model, dtype, pixels, free):
        pipeline = _with_lora(load_pipeline(model, dtype), lora_file)
        getattr(pipeline, offload)()
        return pipeline
    networks = {name: Encoder(model, name, dtype, device).whole() for name in (model.denoiser, *model.text_encoders)}
    pipeline, denoiser = (
        _with_lora(load_pipeline(model, dtype, device, **networks), lora_file),
        networks[model.denoiser],
    )
    if settings.compile != "off" and can_fuse(device):
        family_for(model, settings).fuse(denoiser)
    if settings.compile != "off" and model.spec.has_fixed_shapes:
        denoiser.forward = Graphed(denoiser.forward)
    return pipeline


def _offloading(model: Model, dtype: torch.dtype, pixels: int, free: float) -> str | None:
    """The pipeline's method that makes it fit in so many bytes, if it needs one."""
    sizes = [dtype.itemsize * sum(info.numel for info in model.tensors(name).values()) for name in model.spec.networks]
    if sum(sizes) <= ROOM_FOR_WEIGHTS * (free - dtype.itemsize * DECODING[model.spec.vae_class] * pixels):
        return None
    return "enable_model_cpu_offload" if max(sizes) < ROOM_FOR_WEIGHTS * free else "enable_sequential_cpu_offload"


def _with_lora(pipeline: Any, file: Path | None) -> Any:
    if file:
        pipeline.load_lora_weights(str(file.parent), weight_name=file.name, adapter_name=ADAPTER)
    return pipeline


class StockSampler:
    def __init__(self, model: Model, lora_file: Path | None, settings: Settings, pixels: int | None = None) -> None:
        """`pixels` are those of a picture, if it is not of the run's resolution."""
        self._pipeline = pipeline = _pipeline(model, lora_file, settings, pixels or settings.resolution**2)
        pipeline.set_progress_bar_config(disable=True)
        self._spec, self._takes = model.spec, inspect.signature(pipeline.__call__).parameters
        self._length = (
            {"max_sequence_length": settings.max_sequence_length} if "max_sequence_length" in self._takes else {}
        )
        self._negative: dict[str, Any] = {}
        self._references: dict[str, Any] = {}

    def scale_lora(self, scale: float) -> None:
        self._pipeline.set_adapters(ADAPTER, scale)

    def steer_away(self, negative: str | None, guidance: float, true_cfg_scale: float | None) -> None:
        """Refuses where the pipeline would ignore it, as stock ones do in silence."""
        own_scale = self._spec.guidance_arguments(guidance).get("true_cfg_scale")
        if true_cfg_scale is not None:
            if own_scale is not None or "true_cfg_scale" not in self._takes:
                raise BadInput(f"{self._spec.title} has no --true_cfg_scale here. Use --guidance_scale.")
            self._negative = {"negative_prompt": "", "true_cfg_scale": true_cfg_scale}
        if not negative:
            return
        if "true_cfg_scale" not in self._takes:
            self._negative["callback_on_step_end"] = _require_guidance
        elif (true_cfg_scale or own_scale or 1) <= 1:
            flag = "--true_cfg_scale" if own_scale is None else "--guidance_scale"
            raise BadInput(f"This model heeds --negative_prompt only with a {flag} above 1. Try 4.")
        if "negative_prompt" in self._takes:
            self._negative["negative_prompt"] = negative
        elif "negative_prompt_embeds" in self._takes:
            with torch.no_grad():
                self._negative["negative_prompt_embeds"] = self._pipeline.encode_prompt(negative, **self._length)[0]
        else:
            raise BadInput(f"{self._spec.title} takes no --negative_prompt. Leave it out.")

    def start_from(self, references: list[Image.Image]) -> None:
        self._references = self._spec.reference_arguments(references)

    def draw(self, prompt: str, seed: int, size: tuple[int, int], steps: int, guidance: float) -> Image.Image:
        try:
            return self._pipeline(
                prompt=prompt,
                num_inference_steps=steps,
                generator=torch.Generator().manual_seed(seed),
                **self._spec.size_arguments(*size) | self._references,
                **self._spec.guidance_arguments(guidance) | self._length | self._negative,
            ).images[0]
        except torch.OutOfMemoryError as error:
            raise BadInput(
                f"The GPU ran out of memory with {torch.cuda.memory_reserved() / GIB:.1f} GiB in use. Lower --width "
                "and --height, or raise --gpu_memory, whose default is the run's."
            ) from error


def _require_guidance(pipeline: Any, *_: Any) -> dict[str, Any]:
    """Each pipeline has a rule of its own, and tells only once it runs."""
    if not pipeline.do_classifier_free_guidance:
        raise BadInput(
            "--negative_prompt has no effect without guidance. Raise --guidance_scale, or for a distilled model that "
            "takes none, leave --negative_prompt out."
        )
    return {}
