"""How long a job takes on H100s or H200s, part by part. The rates are fitted to benchmarks/results.json.

A pass takes the time of its matrix products, plus a time for each value that its other kernels touch.
"""

import math
from dataclasses import dataclass
from statistics import mean
from typing import Self

from ..data import count_views
from ..job import Job
from .memory import Footprint
from .previews import LEAST_HELD_OUT, PROBES, preview_interval, preview_prompts
from .summary import STORING_RATE
from .workload import Workload

OPERATIONS_PER_SECOND = 650e12
"""In bf16, at the card's power limit."""
SPEED_OF_FP8, SPEED_OF_FP32 = 1.3, 0.08
SECONDS_PER_VALUE = {"compiled": 6e-12, "fused": 7.3e-12, "eager": 20e-12}
FORWARD_SHARE = 0.38
"""Of those seconds."""
LAST_PRODUCTS = 0.4
"""The share of a forward pass's products that a compiled, frozen block does not recompute."""
HOST_SECONDS_PER_BLOCK = 0.007
"""What Python takes for both passes, with no graph and no compiler. A GPU that is faster waits for it."""
UPDATE_SECONDS_PER_WEIGHT = {"fp32": 18e-12, "lean": 7.5e-12, "adafactor": 28e-12}
ZERO_OVERHEAD = 1.12

LAUNCH_SECONDS = 14.0
READING_RATE = 7e9
"""Bytes a second, from the page cache. Both depend on the host, and the fastest that we met halved the start."""
WARM_UP_SECONDS, RECORDING_SECONDS, COMPILING_SECONDS = 2.5, 0.45, 21.0
"""Once; and the other two for each shape."""
ENCODING_SECONDS, DECODING_SECONDS = 0.08, 0.25
"""For a megapixel, with reading the photo or writing the picture."""


@dataclass(frozen=True)
class _Sample:
    """One picture's pass through the denoiser."""

    products: float
    others: float
    """In seconds, the first for a forward pass and the second for both passes."""

    @classmethod
    def of(cls, job: Job, work: Workload, side: int) -> Self:
        model, settings, layout = job.model, job.settings, job.layout
        pixels, text = model.spec.with_references(
            side**2, settings.max_sequence_length, len(settings.reference_data_dir)
        )
        values, _ = model.spec.activations(model, pixels, text, frozen=bool(work.frozen))
        speed = SPEED_OF_FP32 if settings.mixed_precision == "no" else SPEED_OF_FP8 if layout.fp8_matmul else 1
        kernels = "compiled" if layout.compile else "fused" if work.is_fused and settings.compile != "off" else "eager"
        products = values * model.spec.operations_per_value(model, pixels, text, work.blocks)
        return cls(products / OPERATIONS_PER_SECOND / speed, values * SECONDS_PER_VALUE[kernels])

    @property
    def forward(self) -> float:
        return self.products + FORWARD_SHARE * self.others


def step_seconds(job: Job, work: Workload) -> float:
    settings, layout = job.settings, job.layout
    samples = [_Sample.of(job, work, side) for side in settings.resolutions]
    products, others = (2.2, 1.0) if work.frozen else (3.0, 1.5)  # a trained layer has a second backward product
    products -= layout.recompute * LAST_PRODUCTS * (layout.compile and bool(work.frozen))
    each = mean(products * one.products + others * one.others + layout.recompute * one.forward for one in samples)
    passes = each * settings.train_batch_size * (1 + settings.with_prior_preservation)
    if not (layout.cuda_graph or layout.compile):
        passes = max(passes, HOST_SECONDS_PER_BLOCK * work.blocks)
    state = "adafactor" if settings.optimizer == "adafactor" else "lean" if layout.stochastic_rounding else "fp32"
    update = work.trained * UPDATE_SECONDS_PER_WEIGHT[state]
    passes *= settings.gradient_accumulation_steps
    return ZERO_OVERHEAD * (passes + update / job.world_size) if layout.zero_stage else passes + update


def predict(job: Job) -> dict[str, float] | None:
    """The seconds of a new run's parts, with no download and no network. None where the host's speed decides."""
    settings, layout, model, ranks = job.settings, job.layout, job.model, job.world_size
    if layout.offload_optimizer or layout.offload_parameters:
        return None
    work, megapixels, steps = Workload.of_job(job), settings.resolution**2 / 2**20, settings.max_train_steps
    forward = _Sample.of(job, work, settings.resolution).forward
    is_guided = settings.validation_guidance_scale > 1 and not model.spec.takes_guidance
    picture = settings.num_inference_steps * (1 + is_guided) * forward + DECODING_SECONDS * megapixels

    def drawing(count: int) -> float:
        return math.ceil(count / ranks) * picture

    previews = 0.0
    if (prompts := preview_prompts(job)) or settings.validation_data_dir:
        probes = PROBES * (1 + settings.with_prior_preservation) + LEAST_HELD_OUT * bool(settings.validation_data_dir)
        rounds = 1 + math.ceil(steps / preview_interval(job))
        previews = rounds * (drawing(len(prompts) * settings.num_validation_images) + forward * probes / ranks)
    made = {subject.class_dir: len(subject.class_photos) for subject in job.subjects if subject.class_dir}
    shown = steps * job.global_batch_size * (1 + settings.with_prior_preservation)
    views = min(shown, count_views(job.subjects, settings, model.multiple))
    stored = sum(file.stat().st_size for name in model.spec.networks for file in model.weight_files(name))
    each_shape = RECORDING_SECONDS * layout.cuda_graph + COMPILING_SECONDS * layout.compile * work.prompt_lengths
    checkpoint = Footprint.of(work, settings, layout, ranks).checkpoint
    parts = {
        "start": LAUNCH_SECONDS + stored / READING_RATE,
        "class images": sum(drawing(max(0, settings.num_class_images - count)) for count in made.values()),
        "latents": views * ENCODING_SECONDS * megapixels / ranks,
        "steps": WARM_UP_SECONDS + each_shape * work.shapes + steps * step_seconds(job, work),
        "previews": previews,
        "saving": checkpoint / job.nodes / STORING_RATE,
        "pictures": drawing(len(settings.export_prompt) * settings.export_num_images),
    }
    return {part: round(seconds, 1) for part, seconds in parts.items() if seconds}
