"""R2 and GCS allow one write a second to a key, and answer 429 to more. A delete counts as a write."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

WRITE_INTERVAL = 1.0

_locks: dict[str, threading.Lock] = {}
_written_at: dict[str, float] = {}


@contextmanager
def rate_limited(url: str, *, inherited: bool = False) -> Iterator[None]:
    """Wait until this process may write `url` again. If `inherited`, another process may have just written it."""
    with _locks.setdefault(url, threading.Lock()):
        now = time.monotonic()
        time.sleep(max(0.0, _written_at.get(url, now if inherited else -math.inf) + WRITE_INTERVAL - now))
        try:
            yield
        finally:  # a write that seemed to fail may have arrived
            _written_at[url] = time.monotonic()
