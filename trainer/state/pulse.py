"""A small file that rank 0 keeps fresh, whatever the loop is busy with: the step, and the time of each attempt."""

import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from ..base.errors import Failure
from ..base.storage.folder import FolderStore, replace_file
from ..base.storage.store import Store, read_if_present
from .manifest import Stored
from .output import METRICS, Output

log = logging.getLogger(__name__)

PULSE = ".dreamfleet/pulse.json"
SECONDS = 10.0
LAST_ROWS = 16 << 10


class Shift(Stored):
    """One attempt's time on its workers. That of a killed one ends at its last pulse."""

    started_at: float
    seconds: float
    gpus: int


class Pulse(Stored):
    step: int = 0
    shifts: tuple[Shift, ...] = ()


def read_pulse(store: Store) -> Pulse:
    try:
        return Pulse.model_validate_json(read_if_present(store, PULSE) or b"")
    except ValidationError:
        return Pulse()


def last_logged_step(store: Store) -> int:
    if entry := store.list(METRICS).get(METRICS):
        for line in reversed(store.read(METRICS, max(0, entry.size - LAST_ROWS)).splitlines()):
            with suppress(ValueError, TypeError, KeyError):  # the last row may be half written
                return int(json.loads(line)["step"])
    return 0


@contextmanager
def pulsing(output: Output, gpus: int) -> Iterator[None]:
    started_at, began, over = time.time(), time.monotonic(), threading.Event()
    earlier = read_pulse(output.retrying_store).shifts

    def beat() -> None:
        try:
            shift = Shift(started_at=started_at, seconds=time.monotonic() - began, gpus=gpus)
            pulse = Pulse(step=last_logged_step(FolderStore(output.folder)), shifts=(*earlier, shift))
            replace_file(output.folder / PULSE, pulse.model_dump_json().encode())
            output.publish(PULSE)
        except (Failure, OSError) as error:  # the run will meet a full disk itself, and say more
            log.debug("Could not write the pulse: %s", error)

    def keep_beating() -> None:
        while not over.wait(SECONDS):
            beat()

    beat()
    thread = threading.Thread(target=keep_beating, name="pulse", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        beat()
