"""Keep a worker within `--gpu_memory`, and when memory runs out all the same, say what would fit."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..base.errors import BadInput
from ..job import Job
from ..plan.advice import advice_after_running_out
from ..plan.memory import GIB, PINS_EXACTLY, outside_torch


def allocator_settings() -> str:
    """The user's, or else growing segments, in which fragments waste nothing. Offloaded blocks take only their size."""
    chosen = os.getenv("PYTORCH_CUDA_ALLOC_CONF") or os.getenv("PYTORCH_ALLOC_CONF") or "expandable_segments:True"
    return f"pinned_max_round_threshold_mb:64,{chosen}" if PINS_EXACTLY else chosen


def limit_gpu(device: torch.device, gib: float | None, outside: float) -> None:
    """Of so many GiB, torch's allocator gets all but the bytes that lie `outside` it."""
    torch.cuda.memory._set_allocator_settings(allocator_settings())
    if gib:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, gib * GIB - outside) / total))


@contextmanager
def gpu_budget(job: Job, device: torch.device) -> Iterator[None]:
    undo = ExitStack()  # for a batch's next run
    if device.type == "cuda":
        undo.callback(torch.cuda.set_per_process_memory_fraction, torch.cuda.get_per_process_memory_fraction())
        limit_gpu(device, job.settings.gpu_memory, outside_torch(job.layout, job.world_size))
    try:
        with undo:
            yield
    except torch.OutOfMemoryError as error:
        held = torch.cuda.memory_reserved() / GIB
        raise BadInput(
            f"The GPU ran out of memory with {held:.1f} GiB in use. {advice_after_running_out(job)}"
        ) from error
