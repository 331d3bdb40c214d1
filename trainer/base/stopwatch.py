"""Where a job's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from .console import duration

PARTS = ("start", "class images", "latents", "steps", "previews", "saving", "pictures")
"""`plan` predicts these, and a job reports them as it ends."""


class Stopwatch:
    """Every second counts for exactly one part, which at first is the start."""

    def __init__(self, already: float = 0.0) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._part, self._since = PARTS[0], time.monotonic() - already

    def switch(self, part: str) -> None:
        now = time.monotonic()
        self._seconds[self._part] += now - self._since
        self._part, self._since = part, now

    @contextmanager
    def aside(self, part: str) -> Iterator[None]:
        """Interrupt the present part."""
        interrupted = self._part
        self.switch(part)
        try:
            yield
        finally:
            self.switch(interrupted)

    def read(self) -> dict[str, float]:
        self.switch(self._part)
        return dict(self._seconds)


def breakdown(seconds: Mapping[str, float]) -> str:
    parts = ", ".join(f"{part} {duration(seconds[part])}" for part in PARTS if round(seconds.get(part, 0)))
    return duration(sum(seconds.values())) + (f" ({parts})" if parts else "")
