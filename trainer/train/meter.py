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


class Diverged(Failure):
    """The weights are of no use. The loop adds what became of them, and what to do."""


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
        self.last_update: int | None = None
        """The latest step of this attempt that was not skipped."""
        self.is_failing = False
        """Whether the latest step was skipped, and not merely for an overflow that fp16's loss scale will cure."""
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
        self._watch(pending.step, row)
        self._report(pending.step, row)
        if self._skipped >= MAX_SKIPPED.get(self._job.settings.mixed_precision, USUAL_MAX_SKIPPED):
            raise Diverged(
                f"The gradients were not finite for {self._skipped} steps in a row, up to step {pending.step}"
            )

    def restart_clock(self) -> None:
        """Leave out of the next step's time what was done since the last: a preview, a checkpoint."""
        self._since = time.perf_counter()

    def _watch(self, step: int, row: Metrics) -> None:
        if math.isfinite(row["grad_norm"]) and math.isfinite(row["loss"]):
            self._skipped, self.last_update, self.is_failing = 0, step, False
        else:
            self._skipped += 1
            self.is_failing = self._job.settings.mixed_precision != "fp16" or not math.isfinite(row["loss"])
