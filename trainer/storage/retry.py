"""Riding out an outage. botocore retries for seconds; this retries for as long as training has other work."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ..errors import Failure
from .store import Denied, Unreachable

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
WARN_EVERY = 60.0


class GaveUp(Failure):
    """The bucket kept failing for as long as the job could wait."""


class Patience:
    """Without limit while the work is in the background, and `timeout` seconds of failure once someone waits."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._awaited_since = math.inf
        self._nudge = threading.Event()

    def hurry(self) -> None:
        self._awaited_since = min(self._awaited_since, time.monotonic())
        self._nudge.set()

    def retry(self, action: Callable[[], T]) -> T:
        pause, failing_since, warned = FIRST_PAUSE, math.inf, -math.inf
        while True:
            try:
                return action()
            except (Unreachable, Denied) as error:  # credentials that have expired may yet be renewed
                now = time.monotonic()
                failing_since = min(failing_since, now)
                left = max(failing_since, self._awaited_since) + self.timeout - now
                if left <= 0:
                    raise GaveUp(f"{error} Gave up after {now - failing_since:.0f} s (--upload_timeout).") from None
                if now - warned > WARN_EVERY:
                    warned = now
                    log.warning("%s Still trying.", error)
                self._nudge.wait(min(pause, left))
                self._nudge.clear()
                pause = min(2 * pause, LONGEST_PAUSE)
