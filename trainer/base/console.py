"""The console: bars on a terminal, and plain, occasional lines in a log. All of it goes to stderr."""

import logging
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30.0
LONGEST_SILENCE = 3.0
OUR_LOGGERS = (__name__.partition(".")[0], "__main__")
NOISY_LOGGERS = ("DeepSpeed", "accelerate", "diffusers", "transformers", "huggingface_hub", "peft", "torch")
NOISY_MODULES = r"(accelerate|deepspeed|diffusers|huggingface_hub|peft|torch|transformers|wandb)(\.|$)"


class _Console(logging.Handler):
    last_line = -math.inf

    def __init__(self, rank: int | None) -> None:
        super().__init__()
        self.rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        _Console.last_line = time.monotonic()
        try:
            terminal = sys.stderr.isatty()
            prefix = "" if terminal else time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(record.created))
            if self.rank or (self.rank == 0 and not terminal):
                prefix += f"[rank {self.rank}] "
            if record.levelno >= logging.WARNING:
                prefix += f"{record.levelname.lower()}: "
            # One write, so that the lines of several ranks do not interleave; through tqdm, so that no bar is torn.
            tqdm.write(f"{prefix}{self.format(record)}\n", file=sys.stderr, end="")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass  # a closed terminal or a full log disk is no reason to end a run


def setup_logging(rank: int | None = None) -> None:
    """Show our messages and the libraries' errors. A launcher has no rank; ranks other than 0 show only warnings."""
    root = logging.getLogger()
    root.handlers = [*(each for each in root.handlers if not isinstance(each, _Console)), _Console(rank)]
    for name in OUR_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING if rank else logging.INFO)
    _quieten_libraries(keep_downloads=rank is None and sys.stderr.isatty())


def _quieten_libraries(*, keep_downloads: bool) -> None:
    """Works before the libraries are imported, through their variables, as well as after."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not keep_downloads:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for library in ("diffusers", "transformers"):
        if loaded := sys.modules.get(f"{library}.utils.logging"):
            loaded.disable_progress_bar()
    if sys.warnoptions:  # PYTHONWARNINGS asks to hear them
        return
    for variable in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(_is_error)  # it resets its own level on import
    warnings.filterwarnings("ignore", module=NOISY_MODULES)
    warnings.filterwarnings("ignore", category=FutureWarning)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


@contextmanager
def reassuring(activity: str) -> Iterator[None]:
    """Break the silences of work that cannot be counted: soon at first, and less often once it is known to be slow."""
    began, over = time.monotonic(), threading.Event()

    def watch() -> None:
        while not over.wait(LONGEST_SILENCE / 10):
            now = time.monotonic()
            allowed = LONGEST_SILENCE if now - began < 2 * SECONDS_BETWEEN_LINES else SECONDS_BETWEEN_LINES
            if now - max(began, _Console.last_line) >= allowed:
                log.info("%s (%s)", activity, duration(now - began))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


class Progress:
    def __init__(self, label: str, total: int, done: int, unit: str) -> None:
        self.label, self.total, self.done, self.unit = label, total, done, unit
        self._began = time.monotonic()
        self._last_line: tuple[float, int] | None = None
        self._bar = None
        if done < total and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = tqdm(desc=label, total=total, initial=done, unit=unit, dynamic_ncols=True, smoothing=0.1)

    def advance(self, n: int = 1, **shown: float | str) -> None:
        self.done += n
        if self._bar is not None:
            self._bar.set_postfix_str(_listing(shown), refresh=False)
            self._bar.update(n)
            return
        now = time.monotonic()
        if self._last_line is None or self.done >= self.total or now - self._last_line[0] >= SECONDS_BETWEEN_LINES:
            parts = (f"{self.label}: {self.done}/{self.total}", self._pace(now), _listing(shown))
            log.info("%s", ", ".join(filter(None, parts)))
            self._last_line = now, self.done

    def _pace(self, now: float) -> str:
        """The rate since the last line. The first has none: it would mostly measure warming up."""
        ending = f"took {duration(now - self._began)}" if self.done >= self.total else ""
        if self._last_line is None or self.done == self._last_line[1] or now == self._last_line[0]:
            return ending
        each = (now - self._last_line[0]) / (self.done - self._last_line[1])
        rate = f"{each:.2f} s/{self.unit}" if each >= 1 else f"{1 / each:.2f} {self.unit}/s"
        return f"{rate}, {ending or duration(each * (self.total - self.done)) + ' left'}"

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _listing(shown: dict[str, float | str]) -> str:
    return ", ".join(f"{name} {value:{'.4g' if isinstance(value, float) else ''}}" for name, value in shown.items())


@contextmanager
def progress(label: str, total: int, *, done: int = 0, unit: str = "step") -> Iterator[Progress]:
    """Count work towards a total, with its rate and the time left. Silent on ranks other than 0."""
    meter = Progress(label, total, done, unit)
    try:
        yield meter
    finally:
        meter.close()
