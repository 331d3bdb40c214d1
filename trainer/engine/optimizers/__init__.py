"""Optimizers that work on flat partitions of the weights, and can say what their state means by parameter."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...job import Job
from ..world import World
from .adafactor import Adafactor
from .adamw import AdamW
from .adamw8bit import AdamW8bit
from .base import Optimizer
from .prodigy import Prodigy


def build_optimizer(job: Job, world: World, parameters: Mapping[str, list[Tensor]]) -> Optimizer:
    """One parameter group for each component, so that each has its own rate."""
    settings = job.settings
    groups: list[dict[str, Any]] = []
    for component, flats in parameters.items():
        decay = settings.adam_weight_decay
        if component != job.model.denoiser and settings.adam_weight_decay_text_encoder is not None:
            decay = settings.adam_weight_decay_text_encoder
        groups.append({"params": flats, "component": component, "weight_decay": decay, "lr": settings.learning_rate})
    if settings.optimizer == "adafactor":
        return Adafactor(job, world, groups)
    if settings.optimizer == "prodigy":
        return Prodigy(job, groups)
    return AdamW8bit(job, groups, world.device) if job.layout.eight_bit_adam else AdamW(job, world, groups)
