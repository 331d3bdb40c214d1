"""Each step's figures, read one step late so that the host never waits for the GPU to catch up."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.errors import Failure
from ..job import Job
from .model import LOSSES

Metrics = dict[str, float]

MAX_SKIPPED = {"fp16": 30}
"""Skipped steps in a row that end a job. fp16 may rightly skip a dozen while its loss scale comes down."""
USUAL_MAX_SKIPPED = 10


@dataclass(frozen=True)
class _Pending:
    step: int
    known: Metrics
    results: Tensor
    ready: torch.cuda.Event | None


class Meter:
    def __init__(self, job: Job, device: torch.device, report: Callable[[int, Metrics], None]) -> None:
        self._job, self._device, self._report = job, device, report
        self._pending: _Pending | None = None
        self._skipped = 0
        self._since = time.perf_counter()

    def record(self, step: int, results: Tensor, known: Metrics) -> None:
        """Take what `Engine.step` returned, and report the step before."""
        results, ready = results.to("cpu", non_blocking=True), None
        if self._device.type == "cuda":
            ready = torch.cuda.Event()
            ready.record()
        self.flush()
        self._pending = _Pending(step, known, results, ready)
        if ready is None:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        row = dict(pending.known)
        if pending.ready:
            pending.ready.synchronize()
            row["gpu_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
        row |= dict(zip((*LOSSES, "grad_norm"), pending.results.tolist(), strict=True))
        if not self._job.settings.with_prior_preservation:
            del row["prior_loss"]
        row["seconds"] = time.perf_counter() - self._since
        row["images_per_second"] = self._job.global_batch_size / row["seconds"]
        self.restart_clock()
        self._report(pending.step, row)
        self._watch(pending.step, row["grad_norm"])

    def restart_clock(self) -> None:
        """Leave out of the next step's time what was done since the last: a preview, a checkpoint."""
        self._since = time.perf_counter()

    def _watch(self, step: int, norm: float) -> None:
        self._skipped = 0 if math.isfinite(norm) else self._skipped + 1
        if self._skipped >= MAX_SKIPPED.get(self._job.settings.mixed_precision, USUAL_MAX_SKIPPED):
            raise diverged(f"for {self._skipped} steps in a row, up to step {step}")


def diverged(when: str) -> Failure:
    return Failure(
        f"The gradients were not finite {when}, so those steps changed nothing and no weights were exported. "
        "Lower --learning_rate, use --mixed_precision bf16 in place of fp16, or check that the base model is intact."
    )
