"""Previews: all ranks make the pictures and measure the losses, and rank 0 scores and reports them."""

from collections.abc import Callable

from ..base.seeds import derive_seed
from ..engine.world import World
from ..job import Job
from ..plan.previews import preview_interval, preview_prompts
from ..report.reporter import Reporter
from ..report.scoring.scorer import Scorer
from .checkpoints import Checkpoints
from .held_out import HeldOut
from .sampling import Sampler


class Previews:
    """Making one, and `make`, are collective. All ranks give the same answers."""

    def __init__(
        self,
        job: Job,
        world: World,
        sampler: Sampler,
        fixed_noise_loss: Callable[[], float],
        held_out: HeldOut,
        reporter: Reporter | None,
        checkpoints: Checkpoints,
    ) -> None:
        self.job, self.world, self.sampler, self.fixed_noise_loss = job, world, sampler, fixed_noise_loss
        self.held_out, self.reporter, self.checkpoints = held_out, reporter, checkpoints
        self.prompts, self.interval = preview_prompts(job), preview_interval(job)
        if reporter:
            reporter.history.held_out = held_out.digest
        # Now, while a download keeps no unsaved step waiting.
        self._scorer = Scorer.load(job.settings, job.subjects, job.cache_dir) if reporter and self.prompts else None
        self._agree()

    def due(self, step: int) -> bool:
        scheduled = step % self.interval == 0 or step == self.job.settings.max_train_steps
        return bool(self.prompts or self.held_out.digest) and scheduled and step > self._latest

    def make(self, step: int) -> None:
        settings = self.job.settings
        # The same seeds at every step, so that only the training changes from one preview to the next.
        seeds = [derive_seed(settings.seed, "preview", index) for index in range(settings.num_validation_images)]
        requests = [(prompt, seed) for prompt in self.prompts for seed in seeds]
        made = iter(self.sampler.generate(requests) if requests else ())
        pictures = {prompt: [next(made) for _ in seeds] for prompt in self.prompts}
        losses = {"fixed_noise_loss": self.fixed_noise_loss()} | self.held_out.scores()
        if self.reporter:
            self.reporter.preview(step, pictures, (self._scorer.score(pictures) if self._scorer else {}) | losses)
        self._agree()

    def wants_checkpoint(self, step: int) -> bool:
        """Whether the preview just made is the best so far, so that its weights are worth having."""
        return step == self._best

    def _agree(self) -> None:
        """Learn from rank 0 where the previews stand, which after a restart only it knows."""
        latest, best, ranking = -1, None, []
        if self.reporter and (history := self.reporter.history).previews:
            latest, ranking = history.previews[-1].step, history.verdict.ranking
            best = history.best_once_saved(latest)
        self._latest, self._best, ranking = self.world.gather((latest, best, ranking))[0]
        self.checkpoints.keep(*ranking)
