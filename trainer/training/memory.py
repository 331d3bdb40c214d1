"""Keep a worker within `--gpu_memory`, and when memory runs out all the same, say what would fit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import BadInput
from ..job import Job
from ..planning.choice import advice_after_running_out
from ..planning.memory import GIB, RUNTIME


@contextmanager
def gpu_budget(job: Job, device: torch.device) -> Iterator[None]:
    if device.type == "cuda" and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")  # so that fragments waste nothing
    if device.type == "cuda" and job.settings.gpu_memory:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (job.settings.gpu_memory * GIB - RUNTIME) / total))
    try:
        yield
    except torch.OutOfMemoryError as error:
        held = torch.cuda.memory_reserved() / GIB
        raise BadInput(
            f"The GPU ran out of memory with {held:.1f} GiB in use. {advice_after_running_out(job)}"
        ) from error
