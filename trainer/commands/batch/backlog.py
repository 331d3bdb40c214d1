"""The runs that this node has yet to see ended. One thread plans the next of them, and the slots take it."""

import logging
import random
import threading
import time
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple

from ...base.errors import BadInput, Failure, Stopped
from ...base.storage.many import open_one_of_many
from ...cluster.outcome import Outcome
from ...cluster.signals import StopFlag
from ...cluster.warm import ALONE
from ...data import forgetting
from ...job import Job
from ...parsing.runs import Run
from ...plan.prepare import prepare
from ...report import trackers
from ...state.liveness import is_alive
from ...state.record import Record, read_record
from ...state.refusal import store_refusal, withdraw_refusal
from ...state.request import has_ended
from .source import RunSource

log = logging.getLogger(__name__)

TICK_SECONDS = 0.02
LOOK_SECONDS = 3.0
"""With nothing else to do, how often to look at the runs in others' hands, and for new ones."""
PASSED_IN_A_ROW = 8
"""After so many that others hold or have ended, the next is picked at random, or a late node would read them all."""


class Planned(NamedTuple):
    run: Run
    job: Job
    record: Record | None
    """The output's, when the plan was made."""


class Backlog:
    def __init__(self, source: RunSource, stop: StopFlag, *, wait: float, retry_failed: bool) -> None:
        self.stop = stop
        self.ended: dict[Run, Failure | None] = {}
        self._source, self._wait, self._retry_failed = source, wait, retry_failed
        self._lock = threading.RLock()
        self._open: set[Run] = set()
        """Not ended. Each is waiting, or elsewhere, or being planned, or ready, or with a slot."""
        self._waiting: deque[Run] = deque()
        self._elsewhere: list[Run] = []
        self._ready: Planned | None = None
        self._copies: dict[Run, ExitStack] = {}
        """Of the photos of the runs in hand, to be removed under --forget_photos."""
        self._is_outdated = False
        self._is_over = False
        self._passed = 0
        self._last_ending = time.monotonic()
        self._look_for_runs()
        if not self._open and not wait:
            raise BadInput(f"{source.location} holds no .yaml, .yml or .json file. To wait for some, give --wait.")

    @property
    def left(self) -> int:
        return len(self._open)

    def plan_ahead(self) -> None:
        """Keep one job ready, until all runs have ended."""
        looked = time.monotonic()
        try:
            while not self.stop.is_set():
                with self._lock:
                    run = self._waiting.popleft() if self._waiting and not self._ready else None
                if run:
                    self._consider(run)
                    continue
                is_done = not self._open and time.monotonic() >= self._last_ending + self._wait
                if is_done or (not self._ready and time.monotonic() >= looked + LOOK_SECONDS):
                    self._look_for_runs()
                    looked = time.monotonic()
                    if is_done and not self._open:
                        return
                time.sleep(TICK_SECONDS)
        finally:
            self._is_over = True

    def take(self) -> Planned | None:
        """Wait for the next job. None when there will be no more."""
        while not self._is_over and not self.stop.is_set():
            with self._lock:
                planned, self._ready = self._ready, None
                if planned and self._is_outdated and _lacks_class_images(planned.job):
                    self._waiting.appendleft(planned.run)  # the run that has just ended may have drawn them
                elif planned:
                    return planned
            time.sleep(TICK_SECONDS)
        return None

    def end(self, run: Run, failure: Failure | None) -> None:
        self._let_go(run, finished=not failure)
        if failure:
            log.error("%s: %s", run.name, failure)
        with self._lock:
            self.ended[run] = failure
            self._open.discard(run)
            self._is_outdated, self._last_ending = True, time.monotonic()

    def refuse(self, run: Run, error: Exception) -> None:
        failure = error if isinstance(error, Failure) else Outcome.of(error).error()
        if not isinstance(error, Failure):
            log.error("%s could not be planned.", run.name, exc_info=error)
        if run.output_dir:
            store_refusal(run.output_dir, str(failure))
        self.end(run, failure)

    def put_back(self, run: Run) -> None:
        self._let_go(run)
        with self._lock:
            self._waiting.append(run)

    def give_way(self, run: Run) -> None:
        """Another node was faster. Go on from some other place, or both would plan the same next run too."""
        self._let_go(run)
        with self._lock:
            self._elsewhere.append(run)
            self._jump()

    def close(self) -> None:
        for run in list(self._copies):
            self._let_go(run)

    def _jump(self) -> None:
        with self._lock:
            self._waiting.rotate(random.randrange(len(self._waiting) + 1))

    def _pass(self) -> None:
        self._passed += 1
        if self._passed >= PASSED_IN_A_ROW:
            self._jump()

    def _let_go(self, run: Run, *, finished: bool = False) -> None:
        copies = self._copies.pop(run, ExitStack())
        if finished:
            copies.close()
        else:
            copies.__exit__(Stopped, Stopped(), None)

    def _look_for_runs(self) -> None:
        runs = self._source.read()
        with self._lock:
            # A file that was corrected or removed takes its refusal with it.
            self.ended = {run: self.ended[run] for run in runs if run in self.ended}
            new = [run for run in runs if run not in self.ended and run not in self._open]
            self._open.update(new)
            self._waiting.extend([*self._elsewhere, *new])
            self._elsewhere.clear()

    def _consider(self, run: Run) -> None:
        try:
            self._let_go(run)
            if not run.settings:
                raise BadInput(run.refusal)
            store = open_one_of_many(run.settings.output_dir)
            record = read_record(store)
            if record and record.holder and is_alive(record.holder):
                self._elsewhere.append(run)
                self._pass()
            elif record and has_ended(store, record, run.settings) and not self._is_to_retry(record):
                withdraw_refusal(store)
                self.end(run, BadInput(record.cause) if record.state == "failed" else None)
                self._pass()
            else:
                log.info("Planning %s", run.name)
                self._is_outdated, self._passed = False, 0
                trackers.check(run.settings)
                self._copies.setdefault(run, ExitStack()).enter_context(forgetting(run.settings, staged=True))
                self._ready = Planned(run, prepare(run.settings, ALONE), record)
        except Stopped:
            self.put_back(run)
        except Exception as error:
            self.refuse(run, error)

    def _is_to_retry(self, record: Record) -> bool:
        return self._retry_failed and record.state == "failed"


def _lacks_class_images(job: Job) -> bool:
    return any(each.class_dir and len(each.class_photos) < job.settings.num_class_images for each in job.subjects)
