"""How long a step takes on an H100 or H200. The rates are fitted to benchmarks/results.json and predictions.json.

A pass takes the time of its matrix products and its attention, plus a time for each value that its other kernels touch.
Without a CUDA graph it may instead wait for Python, or for blocks to cross the bus.
"""

from dataclasses import dataclass
from statistics import mean
from typing import Self

from ..data import prompts
from ..job import Job
from .memory import UPDATE_PIECES, streamed_bytes
from .traffic import over_pcie
from .workload import Workload

PRODUCTS_PER_SECOND, ATTENTION_PER_SECOND = 650e12, 550e12
"""Operations in bf16, at the card's power limit."""
SPEED_OF_FP8, SPEED_OF_FP32, SPEED_WITH_WEIGHED_SCORES = 1.45, 0.08, 0.58
SECONDS_PER_VALUE = {"compiled": 4e-12, "fused": 5e-12, "attention fused": 12e-12, "stock": 20e-12}
FORWARD_SHARE = 0.38
"""Of those seconds."""
LAST_PRODUCTS = 0.4
"""The share of a forward pass's products that a compiled, frozen block does not recompute."""
DECODING_SECONDS_PER_WEIGHT = {"compiled": 1.3e-12, "eager": 5e-12}
HOST_SECONDS_PER_BLOCK = {"compiled": 0.003, "eager": 0.0065}
"""What Python takes for both passes. Recomputing adds the forward one's share."""
BUS_RATE, BUS_RATE_BOTH_WAYS = 50e9, 62e9
"""Bytes a second."""
SECONDS_PER_UNET_BLOCK = 2.2e-4
"""For both passes, whatever the batch: its many kernels are too small to fill the GPU."""
UPDATE_SECONDS_PER_WEIGHT = {"fp32": 18e-12, "lean": 7.5e-12, "adafactor": 28e-12}
HOST_SECONDS_PER_PIECE = 2e-4
"""Of 8-bit AdamW's update."""
ZERO_SECONDS_PER_WEIGHT, ZERO_ON_HOST = 9e-12, 1.12
"""DeepSpeed's copies of weights and gradients within a GPU, and the factor by which its hooks slow Python."""
LETTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class _Sample:
    """One picture's pass through the denoiser."""

    products: float
    attention: float
    others: float
    """In seconds, the last for both passes and the others for a forward pass."""

    @classmethod
    def of(cls, job: Job, work: Workload, side: int) -> Self:
        model, settings, spec = job.model, job.settings, job.model.spec
        pixels, text = spec.with_references(side**2, _prompt_tokens(job), len(settings.reference_data_dir))
        values, _ = spec.activations(model, pixels, text, frozen=bool(work.frozen))
        products, attention = spec.operations_per_value(model, pixels, text, work.blocks)
        speed = SPEED_OF_FP32 if settings.mixed_precision == "no" else 1
        products /= PRODUCTS_PER_SECOND * speed * (SPEED_OF_FP8 if job.layout.fp8_matmul else 1)
        attention /= ATTENTION_PER_SECOND * speed * (SPEED_WITH_WEIGHED_SCORES if spec.weighs_scores else 1)
        return cls(values * products, values * attention, values * SECONDS_PER_VALUE[_kernels(job, work)])

    @property
    def forward(self) -> float:
        return self.products + self.attention + FORWARD_SHARE * self.others

    def backward(self, is_frozen: bool) -> float:
        """A trained layer has a second product. Attention has five where it had two."""
        of_products, of_others = (1.1, 1.0) if is_frozen else (2.0, 1.5)
        return of_products * self.products + 2.5 * self.attention + (of_others - FORWARD_SHARE) * self.others


def forward_seconds(job: Job, work: Workload, at_once: int) -> float:
    """One picture's share of a pass with no gradient."""
    computing = at_once * _Sample.of(job, work, job.settings.resolution).forward + _for_any_batch(job, work)
    return max(computing, FORWARD_SHARE * _in_python(job, work), _fetching(job, work)) / at_once


def probe_seconds(job: Job, work: Workload) -> float:
    """The same for a loss at fixed noise, which is never compiled, and only for a UNet recorded as a graph."""
    at_once = job.settings.sample_batch_size if work.shapes == 1 else 1
    is_recorded = job.layout.cuda_graph and work.is_unet
    in_python = 0 if is_recorded else FORWARD_SHARE * HOST_SECONDS_PER_BLOCK["eager"] * work.blocks
    return max(forward_seconds(job, work, at_once), in_python / at_once)


def step_seconds(job: Job, work: Workload) -> float:
    settings, layout = job.settings, job.layout
    samples = [_Sample.of(job, work, side) for side in settings.resolutions]
    count = settings.train_batch_size * (1 + settings.with_prior_preservation)
    forward = count * mean(one.forward for one in samples) + _for_any_batch(job, work)
    backward = layout.recompute * forward + count * mean(one.backward(bool(work.frozen)) for one in samples)
    if layout.compile and work.frozen:
        backward -= layout.recompute * LAST_PRODUCTS * count * mean(one.products for one in samples)
    backward += (1 - FORWARD_SHARE) * SECONDS_PER_UNET_BLOCK * work.blocks * work.is_unet
    update, fetching = _update(job, work), _fetching(job, work)
    if layout.streams and not work.frozen:  # each block is updated in the backward pass, and goes back with its state
        both_ways = over_pcie(work, settings, layout, 1) - sum(streamed_bytes(work, layout))
        backward, update = max(backward + update, both_ways / BUS_RATE_BOTH_WAYS), 0
    in_python = _in_python(job, work)
    if layout.zero_stage:
        backward += work.trained * ZERO_SECONDS_PER_WEIGHT
        in_python, update = in_python * ZERO_ON_HOST, update / job.world_size
    passes = max(forward, fetching, FORWARD_SHARE * in_python)
    passes += max(backward, fetching, (1 - FORWARD_SHARE * (1 - layout.recompute)) * in_python)
    return passes * settings.gradient_accumulation_steps + update


def _update(job: Job, work: Workload) -> float:
    layout = job.layout
    state = "adafactor" if job.settings.optimizer == "adafactor" else "lean" if layout.stochastic_rounding else "fp32"
    in_python = UPDATE_PIECES * HOST_SECONDS_PER_PIECE * layout.eight_bit_adam
    return max(work.trained * UPDATE_SECONDS_PER_WEIGHT[state], in_python)


def _for_any_batch(job: Job, work: Workload) -> float:
    """In a forward pass."""
    decoding = work.frozen * DECODING_SECONDS_PER_WEIGHT["compiled" if job.layout.compile else "eager"]
    return (
        decoding * bool(job.layout.frozen_codec) + FORWARD_SHARE * SECONDS_PER_UNET_BLOCK * work.blocks * work.is_unet
    )


def _fetching(job: Job, work: Workload) -> float:
    return sum(streamed_bytes(work, job.layout)) / BUS_RATE


def _in_python(job: Job, work: Workload) -> float:
    each = HOST_SECONDS_PER_BLOCK["compiled" if job.layout.compile else "eager"]
    return 0 if job.layout.cuda_graph else each * work.blocks


def _kernels(job: Job, work: Workload) -> str:
    if job.layout.compile:
        return "compiled"
    if job.settings.compile == "off" or work.saved.fused == work.saved.stock:  # the family has no kernels of its own
        return "stock"
    return "fused" if work.is_fused else "attention fused"


def _prompt_tokens(job: Job) -> int:
    most = job.settings.max_sequence_length
    if job.model.spec.pads_prompts:
        return most
    return round(mean(min(most, len(each) / LETTERS_PER_TOKEN) for each in prompts(job.subjects, job.settings)))
