"""The training loop. The step is its only position: data, noise and rates all follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..base.console import progress
from ..base.errors import Failure, Stopped
from ..base.stopwatch import Stopwatch
from ..engine.base import Engine
from ..job import Job
from ..report.reporter import Reporter
from .batches import Batches
from .checkpoints import Checkpoints, Position
from .meter import Diverged, Meter, Metrics
from .previews import Previews
from .runtime import Runtime
from .schedule import Rates


@dataclass
class Loop:
    job: Job
    runtime: Runtime
    engine: Engine
    batches: Batches
    checkpoints: Checkpoints
    previews: Previews
    reporter: Reporter | None
    position: Position
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    saved: int = field(init=False)

    def run(self, after_step: Callable[[], None] = lambda: None) -> None:
        """Returns once the last step's save has begun. When told to stop, saves the step that it is at and raises."""
        self.stopwatch.switch("steps")
        self.saved = began = self.position.step
        with progress("Training", self.job.settings.max_train_steps, done=self.position.step) as self._progress:
            self._meter = Meter(self.job, self.runtime.world.device, self._report)
            try:
                self._train(after_step)
            except Stopped:
                self._save()
                self.checkpoints.wait()
                message = f"Stopped at step {self.position.step}, with nothing lost. Run the same command to continue."
                raise Stopped(message) from None
            except Diverged as error:
                raise self._fall_back(error, began) from None
        self.stopwatch.switch("saving")

    def _train(self, after_step: Callable[[], None]) -> None:
        rates, last = Rates(self.job), self.job.settings.max_train_steps
        if self.position.step >= last:
            self._check_result()
        self._preview()
        for step in range(self.position.step + 1, last + 1):
            results = self.engine.step(step, self.batches.at(self.position.samples), rates(step))
            self.position = Position(step, self.position.samples + self.job.global_batch_size)
            self._meter.record(step, results, self._known(rates(step)))
            after_step()

            stopping, due = self.runtime.world.any(self.runtime.stop.is_set(), self.checkpoints.due(step))
            if stopping and step < last:
                raise Stopped
            if step == last:
                self._check_result()
            if due or step == last:
                self._save()
            self._preview()

    def _check_result(self) -> None:
        """No later step will try the last weights, and they can be finite and still yield nothing but NaN."""
        self._meter.flush()
        if not self.engine.scalars()["updates"]:
            raise Diverged("The gradients were not finite at any step")
        if self._meter.is_failing:
            raise Diverged("The gradients were not finite at the last step")
        with torch.no_grad():
            losses = self.engine.assembly(self.batches.first_sample())
        if self.runtime.world.any(not losses.isfinite().all())[0]:
            raise Diverged(f"The loss is not finite with the weights of step {self.position.step}")
        self.checkpoints.trust(before=self.position.step + 1)

    def _fall_back(self, error: Diverged, began: int) -> Failure:
        """Take back what this attempt has saved of the broken weights. Earlier attempts had other settings, perhaps."""
        left = self.checkpoints.withdraw(since=self._meter.last_update or began + 1)
        if not left:
            then = "run it again"
        else:
            then = f"run it again: it goes on from checkpoint-{left[0]}. If that fails too, "
            then += f"add --resume_from_checkpoint checkpoint-{left[1]}" if left[1:] else "choose another --output_dir"
        return Failure(
            f"{error}, so nothing was exported. Lower --learning_rate, use --mixed_precision bf16 in place of fp16, "
            f"or check that the base model is intact. Then {then}."
        )

    def _save(self) -> None:
        if self.saved == self.position.step:
            return
        self._meter.flush()
        with self.stopwatch.aside("saving"):
            self.checkpoints.save(self.position, self.engine)
            self.saved = self.position.step
            if self.reporter:
                self.reporter.sync()
        self._meter.restart_clock()

    def _preview(self) -> None:
        step = self.position.step
        if not self.previews.due(step):
            return
        self._meter.flush()
        with self.stopwatch.aside("previews"), self.engine.as_exported():
            self.previews.make(step)
        if self.previews.wants_checkpoint(step):
            self._save()
        self._meter.restart_clock()

    def _known(self, rates: dict[str, float]) -> Metrics:
        rate, *text_rates = rates.values()
        row = {"lr": rate, "samples": self.position.samples}
        return row | ({"text_encoder_lr": text_rates[0]} if text_rates else {})

    def _report(self, step: int, row: Metrics) -> None:
        self.checkpoints.trust(before=self._meter.last_update or 0)
        self._progress.advance(loss=row["loss"])
        if self.reporter:
            self.reporter.step(step, row | self.checkpoints.timings())
