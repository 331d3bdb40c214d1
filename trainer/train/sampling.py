"""Pictures from the weights as they stand in the engine, by the stock pipeline on training's own kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from PIL.Image import Image, fromarray

from ..data import reference_views
from ..engine.base import Engine
from ..engine.kernels import compiled_inference
from ..families.model import Tensors
from ..job import Job
from ..models.loading import load_component, load_pipeline
from .assistant import switched_off
from .cache import require_finite
from .model import TrainingModel
from .runtime import Runtime, release_memory
from .text import Prompts

Request = tuple[str, int]
"""A prompt and a seed."""


class Sampler:
    def __init__(self, job: Job, runtime: Runtime, networks: TrainingModel, engine: Engine, prompts: Prompts) -> None:
        self._job, self._runtime, self._networks, self._prompts = job, runtime, networks, prompts
        self._blocks = engine.assembly.blocks
        self._forward = networks.graphed_denoiser if job.layout.cuda_graph else networks.denoiser.forward

    def generate(self, requests: Sequence[Request]) -> list[Image]:
        """All the pictures, on every rank. Collective."""
        mine = {index: picture for _, made in self.rounds(requests) for index, picture in made.items()}
        everyones = {index: picture for made in self._runtime.world.gather(mine) for index, picture in made.items()}
        return [everyones[index] for index in range(len(requests))]

    def rounds(self, requests: Sequence[Request]) -> Iterator[tuple[int, dict[int, Image]]]:
        """For each round, how many pictures all ranks made, and this rank's own by their index. Collective."""
        world = self._runtime.world
        with self._sampling(), switched_off(self._networks.assistant):
            for turn in self._runtime.chunks(range(len(requests)), self._job.settings.sample_batch_size):
                mine = turn[world.rank :: world.size]
                # A rank with nothing to draw still draws: the others need its shards of the weights.
                pictures = self._draw([requests[index] for index in mine or turn[:1]])
                yield len(turn), dict(zip(mine, pictures, strict=False))

    def _draw(self, requests: Sequence[Request]) -> list[Image]:
        settings, family = self._job.settings, self._networks.family
        text = self._condition([prompt for prompt, _ in requests])
        negative = self._condition([""] * len(requests))
        with torch.no_grad():
            pixels = self._pipeline(
                **family.pipeline_arguments(text, negative, settings.validation_guidance_scale),
                **self._canvas,
                num_inference_steps=settings.num_inference_steps,
                generator=[torch.Generator().manual_seed(seed) for _, seed in requests],
                callback_on_step_end=self._between_steps,
                output_type="pt",
            ).images
        # As the pipeline would, but on the GPU, which waits meanwhile.
        levels = (pixels.float() * 255).round().byte().permute(0, 2, 3, 1).contiguous()
        return list(map(fromarray, levels.cpu().numpy()))

    def _between_steps(self, *_: Any) -> dict[str, Any]:
        self._runtime.check_stop()  # a grace period can be shorter than one picture
        return {}

    @torch.no_grad()
    def _condition(self, prompts: list[str]) -> Tensors:
        device = self._runtime.world.device
        return self._networks.condition({key: value.to(device) for key, value in self._prompts(prompts).items()})

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        self._pipeline.vae.to(self._runtime.world.device)
        self._networks.set_training(False)
        denoiser: Any = self._networks.denoiser
        usual, denoiser.forward = denoiser.forward, self._forward
        try:
            with compiled_inference(self._blocks):
                yield
        finally:
            denoiser.forward = usual
            self._networks.set_training(True)
            self._pipeline.vae.to("cpu")
            release_memory()

    @cached_property
    def _canvas(self) -> dict[str, Any]:
        """The pipeline's arguments for the size of a picture and, in an edit, for what it is made from."""
        job = self._job
        views = reference_views(job.preview_references, job.settings, job.model.multiple)
        size = views[0].size if views else (job.settings.resolution, job.settings.resolution)
        spec, references = job.model.spec, [view.pixels() for view in views]
        return spec.size_arguments(*size) | (spec.reference_arguments(references) if references else {})

    @cached_property
    def _pipeline(self) -> Any:
        model = self._job.model
        vae = load_component(model, "vae", self._networks.family.vae_dtype)
        vae.decode = partial(_decode, vae.decode, vae.dtype)
        parts: dict[str, Any] = dict.fromkeys((*model.text_encoders, *model.spec.tokenizers))  # their work is cached
        parts.pop("processor", None)  # a pipeline may ask this one for its template as it is built
        parts |= {"vae": vae, model.denoiser: self._networks.denoiser}
        pipeline = load_pipeline(model, **parts)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline


def _decode(decode: Any, dtype: torch.dtype, latents: torch.Tensor, **options: Any) -> Any:
    decoded = decode(latents.to(dtype), **options)  # under fp16 the VAE may run in fp32, and only some pipelines cast
    if latents.isfinite().all():  # or else the denoiser is at fault
        problem = f"The VAE gives NaN or infinity for a picture that it decodes, in {dtype}. Name a sound one with"
        advice = "--pretrained_vae_model_name_or_path, or try --mixed_precision no."
        require_finite({"pixels": decoded[0]}, f"{problem} {advice}")
    return decoded
