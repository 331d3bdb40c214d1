"""How many photos go into a pass, and how many pictures are drawn at once."""

import logging
import math
from collections.abc import Iterable
from itertools import filterfalse, takewhile

from ..base.errors import BadInput
from ..config import Settings
from ..job import Job
from ..state.manifest import Manifest
from .hardware import Hardware
from .memory import GIB, Footprint
from .previews import missing_class_images, preview_prompts
from .workload import Workload

log = logging.getLogger(__name__)

SHARE_OF_GPU = 0.8
"""The most that larger batches may fill. They gain too little to risk the memory that a desktop takes."""
MOST_PICTURES = 4
"""At once. Most of the gain comes with the second."""
BATCH_SIZES = ("train_batch_size", "sample_batch_size")

Sizes = dict[str, int]


def with_accumulation(settings: Settings, ranks: int) -> Settings:
    if settings.global_batch_size is None:
        return settings
    passes, remainder = divmod(settings.global_batch_size, settings.train_batch_size * ranks)
    if remainder:
        raise BadInput(
            f"--global_batch_size {settings.global_batch_size} does not divide among {ranks} ranks that take "
            f"{settings.train_batch_size} at a time. Choose a multiple of {settings.train_batch_size * ranks}."
        )
    if settings.given("gradient_accumulation_steps") and settings.gradient_accumulation_steps != passes:
        log.info("Accumulating over %d passes, to hold --global_batch_size on %d ranks.", passes, ranks)
    return settings.replace(gradient_accumulation_steps=passes)


def with_larger_batches(job: Job, asked: Settings, hardware: Hardware, resumed: Manifest | None) -> Job:
    """One picture leaves a UNet's kernels too small to fill the GPU. The layout stays, and so does what was `asked`."""
    if job.model.denoiser != "unet" or not job.layout.cuda_graph or job.nodes > 1:  # other nodes may have other cards
        return job
    larger, room = job, SHARE_OF_GPU * (hardware.gpu_memory or 0)
    if not (asked.given("train_batch_size") or asked.given("gradient_accumulation_steps")):
        larger = _first_that_fits(larger, _passes(job, resumed), room)
    if not asked.given("sample_batch_size"):
        larger = _first_that_fits(larger, _pictures(job), room)
    if flags := flags_for_single_pictures(larger.settings, filterfalse(asked.given, BATCH_SIZES)):
        sizes = larger.settings.train_batch_size, larger.settings.sample_batch_size
        taking = "The GPU has room to train on %d and draw %d at a time, which takes %.1f GiB more than with %s."
        log.info(taking, *sizes, (_needs(larger) - _needs(job)) / GIB, flags)
    return larger


def flags_for_single_pictures(settings: Settings, names: Iterable[str] = BATCH_SIZES) -> str:
    return " ".join(f"--{name} 1" for name in names if getattr(settings, name) > 1)


def _passes(job: Job, resumed: Manifest | None) -> list[Sizes]:
    """The fewest first. A run that has begun prefers its own, which round as before."""
    photos, before = job.settings.gradient_accumulation_steps, resumed and resumed.settings.get("train_batch_size")
    sizes = sorted((size for size in range(photos, 0, -1) if photos % size == 0), key=lambda size: size != before)
    larger = takewhile(lambda size: size > 1, sizes)  # the job has passes of one already
    return [{"train_batch_size": size, "gradient_accumulation_steps": photos // size} for size in larger]


def _pictures(job: Job) -> list[Sizes]:
    settings = job.settings
    previews = len(preview_prompts(job)) * settings.num_validation_images
    most = max(previews, len(settings.export_prompt) * settings.export_num_images, *missing_class_images(job))
    return [{"sample_batch_size": size} for size in range(min(MOST_PICTURES, math.ceil(most / job.world_size)), 1, -1)]


def _first_that_fits(job: Job, choices: Iterable[Sizes], room: float) -> Job:
    jobs = (job.model_copy(update={"settings": job.settings.replace(**sizes)}) for sizes in choices)
    return next((each for each in jobs if _needs(each) <= room), job)


def _needs(job: Job) -> float:
    return Footprint.of(Workload.of_job(job), job.settings, job.layout, job.world_size).gpu
