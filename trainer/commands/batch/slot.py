"""One GPU's part in a batch: take a planned run, claim its output, and watch the worker do it."""

import logging
import sys

from ...base.errors import BadInput, Failure, Stopped
from ...base.storage.many import open_one_of_many
from ...base.threads import Flag
from ...cluster.outcome import Kind
from ...cluster.warm import WarmWorker
from ...state.claim import claim
from ...state.record import Record
from ...state.refusal import withdraw_refusal
from ...state.request import note_request
from .backlog import Backlog, Planned

log = logging.getLogger(__name__)


class Slot:
    def __init__(self, backlog: Backlog, worker: WarmWorker) -> None:
        self.backlog, self.worker = backlog, worker

    def work(self) -> None:
        try:
            while (planned := self.backlog.take()) and self.worker.make_ready(planned.job):
                try:
                    self._attempt(planned)
                except Stopped:
                    self.backlog.give_way(planned.run)
                except Exception as error:
                    self.backlog.refuse(planned.run, error)
        finally:
            self.worker.kill()

    def _attempt(self, planned: Planned) -> None:
        """Raises `Stopped` if the run is not ours to do now."""
        run, job, record = planned
        store = open_one_of_many(job.settings.output_dir)

        def as_planned(found: Record | None) -> None:
            if found != record:  # another node has taken the run, or has even ended it
                raise Stopped

        held = None
        try:
            with claim(job, True, self.backlog.stop, as_planned) as held:
                assert run.settings
                note_request(store, run.settings)
                if not held.finished:
                    self._train(planned, held.lost)
        except Failure as failure:
            if held is None:
                raise
            if held.lost.is_set() or isinstance(failure, Stopped):
                log.warning("%s: %s", run.name, failure)
                self.backlog.put_back(run)
            else:
                self.backlog.end(run, BadInput(str(failure)))
            return
        withdraw_refusal(store)
        log.info("%s is finished, in %s", run.name, job.settings.output_dir)
        self.backlog.end(run, None)

    def _train(self, planned: Planned, lost: Flag) -> None:
        outcome = self.worker.do(planned.job, planned.run.name, lost)
        print(outcome.details, end="", file=sys.stderr, flush=True)
        if outcome.kind is Kind.FAILED and (outcome.details or self.worker.has_died):
            # The fault may not be the run's. If it is, the claim soon refuses it under --max_idle_restarts.
            raise Stopped(outcome.message)
        if failure := outcome.error():
            raise failure
