"""Riding out an outage. botocore retries for seconds; this retries for as long as training has other work."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

from ..errors import Failure, Stopped
from ..threads import Flag
from .locations import is_remote, open_store
from .store import Denied, Store, Unreachable

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
WARN_EVERY = 60.0
TIMEOUT = 600.0
"""Where no --upload_timeout applies."""

_reached: set[str] = set()
"""The buckets that have answered this process."""


class GaveUp(Failure):
    """The bucket kept failing for as long as the job could wait."""


class RetryPolicy:
    """Without limit while the work is in the background, and `timeout` seconds of failure once someone waits."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = TIMEOUT if timeout is None else timeout
        self._setting = "" if timeout is None else " (--upload_timeout)"
        self._awaited_since = math.inf
        self._nudge = threading.Event()

    def start_timeout(self) -> None:
        self._awaited_since = min(self._awaited_since, time.monotonic())
        self._nudge.set()

    def retry(self, action: Callable[[], T], errors: tuple[type[Failure], ...] = (Unreachable, Denied)) -> T:
        """By default a refusal is retried too: credentials that have expired may yet be renewed."""
        pause, failing_since, warned = FIRST_PAUSE, math.inf, -math.inf
        while True:
            try:
                return action()
            except errors as error:
                now = time.monotonic()
                failing_since = min(failing_since, now)
                left = max(failing_since, self._awaited_since) + self.timeout - now
                if left <= 0:
                    raise GaveUp(f"{error} Gave up after {now - failing_since:.0f} s{self._setting}.") from None
                if now - warned > WARN_EVERY:
                    warned = now
                    log.warning("%s Still trying.", error)
                self._nudge.wait(min(pause, left))
                self._nudge.clear()
                pause = min(2 * pause, LONGEST_PAUSE)


def open_with_retries(
    location: str | Path, timeout: float | None = None, *, reached: bool = False, stop: Flag | None = None
) -> Store:
    """For transfers that someone waits for. Each rides out an outage of `timeout` seconds, unless `stop` is set.

    A refusal fails at once, and so does a bucket that has never answered, since the endpoint may be wrong. A worker
    passes `reached`: its launcher has had the answer.
    """
    store = open_store(location)
    return cast(Store, RetryingStore(store, timeout, reached, stop)) if is_remote(location) else store


class RetryingStore:
    def __init__(self, store: Store, timeout: float | None, reached: bool, stop: Flag | None) -> None:
        self._store, self._timeout, self._stop = store, timeout, stop
        self._bucket = store.url().split("/")[2]
        if reached:
            _reached.add(self._bucket)

    def url(self, key: str = "") -> str:
        return self._store.url(key)

    def delete(self, keys: Iterable[str]) -> None:
        if every := tuple(keys):
            self._retry(lambda: self._store.delete(every))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._retry(lambda: getattr(self._store, method)(*arguments))

    def _retry(self, action: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return action()
            except Unreachable as error:
                if self._stop and self._stop.is_set():
                    raise Stopped(f"Stopped while waiting for the bucket. {error}") from None
                raise

        policy = RetryPolicy(self._timeout)
        policy.start_timeout()
        result = policy.retry(attempt, (Unreachable,)) if self._bucket in _reached else action()
        _reached.add(self._bucket)
        return result
