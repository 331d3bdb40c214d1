"""The one thing that training reports to. It exists on rank 0 only."""

import logging
import time
from collections.abc import Mapping, Sequence

from PIL import Image

from ..base.storage.folder import replace_file
from ..job import Job
from ..state.output import CARD, PAGE, Output
from .card import model_card
from .history import History
from .page import Page
from .trackers import open_trackers
from .usage import export_command

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SYNCS = 60.0


class Reporter:
    def __init__(self, job: Job, output: Output, start_step: int, device: str = "CPU") -> None:
        self.job, self.output = job, output
        self.history = History(job, output, start_step, device)
        self._page = Page(self.history)
        self._trackers = open_trackers(self.history)
        self.sync()

    def step(self, step: int, row: dict[str, float]) -> None:
        self.history.add_step(step, row)
        for tracker in self._trackers:
            tracker.step(step, row)
        if time.monotonic() >= self._next_sync or self.history.verdict.recommended != self._recommended:
            self.sync()

    def preview(self, step: int, pictures: Mapping[str, Sequence[Image.Image]], scores: dict[str, float]) -> None:
        history, before = self.history, self.history.verdict
        history.add_preview(step, pictures, scores)
        preview, verdict = history.previews[-1], history.verdict
        for tracker in self._trackers:
            tracker.preview(preview, history.best_once_saved(step))
        shown = (
            f"{name.replace('_', ' ')} {score:.{4 if name.endswith('loss') else 3}f}"
            for name, score in preview.scores.items()
        )
        log.info("Preview at step %d: %s", step, ", ".join(shown))
        if verdict.overfitted and not before.overfitted:
            log.warning("Step %d looks overfitted: %s.", step, " and ".join(verdict.overfitted[step]))
        if verdict.drifted and not before.drifted:
            prior = self.job.settings.with_prior_preservation
            remedy = "A higher --prior_loss_weight" if prior else "Prior preservation"
            log.warning("At step %d the class prompt yields the subject. %s counters this.", step, remedy)
        self.sync()

    def sync(self) -> None:
        """Bring the output up to date, which matters when it is a bucket."""
        self._recommended = self.history.verdict.recommended
        self.history.publish()
        for tracker in self._trackers:
            self.output.publish(*tracker.flush())
        try:
            self._write(PAGE, self._page.render())
        except Exception as error:  # the page is never worth the run
            log.warning("Could not write %s: %r", PAGE, error)
        self._next_sync = time.monotonic() + SECONDS_BETWEEN_SYNCS

    def finish(self, exported: list[str]) -> None:
        """The export is written: `exported` names its files within the output."""
        self._write(CARD, model_card(self.history))
        for tracker in self._trackers:
            tracker.export(exported)
        recommended = self.history.verdict.recommended
        if recommended not in (None, self.history.step):
            command = export_command(self.job, recommended)
            log.info("Step %d scored better than the last one. To use it:\n  %s", recommended, command)

    def close(self, state: str) -> None:
        """End the attempt as finished, stopped or failed."""
        self.history.state = state
        for tracker in self._trackers:
            tracker.close(state)
        self.sync()
        self.history.close()

    def _write(self, name: str, text: str) -> None:
        replace_file(self.output.folder / name, text.encode(errors="replace"))
        self.output.publish(name)
