"""A signal only sets a flag. Whoever polls the flag decides when it is safe to stop."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class StopFlag:
    """Like `threading.Event`, but with no lock for a second signal to deadlock on."""

    def __init__(self) -> None:
        self.reason = ""
        self.interrupts = 0

    def set(self, reason: str = "a request to stop") -> None:
        self.reason = self.reason or reason

    def is_set(self) -> bool:
        return bool(self.reason)

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self.is_set() and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
        return self.is_set()

    @property
    def at_once(self) -> bool:
        """A second Ctrl-C. Only a terminal counts, since schedulers and containers repeat their signals."""
        return self.interrupts > 1 and (os.isatty(0) or os.isatty(2))

    def handle(self, number: int, frame: FrameType | None) -> None:
        self.interrupts += number == signal.SIGINT
        self.set(signal.Signals(number).name)


@contextmanager
def stop_on_signals(*, last_act: bool = False) -> Iterator[StopFlag]:
    """The `last_act` of a process that was stopped leaves the signals ignored, lest a repeat replace the exit code."""
    stop = StopFlag()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    caught = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    before = {number: signal.signal(number, stop.handle) for number in caught}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if last_act and stop.is_set() else handler)


@contextmanager
def signals_held() -> Iterator[None]:
    """A child started inside inherits the mask, so a signal waits for its handlers instead of killing it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
