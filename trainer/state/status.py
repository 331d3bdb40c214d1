"""How a run stands, as seen from outside."""

import json
import time
from contextlib import suppress
from typing import NamedTuple

from ..base.errors import BadInput
from ..base.storage.store import Store
from .catalog import find_checkpoints
from .manifest import Damaged
from .output import METRICS
from .record import Holder, State, read_record

CLOCK_SKEW = 30.0
LAST_ROWS = 16 << 10


class Status(NamedTuple):
    """These names are the keys of `status --json`."""

    state: State
    step: int
    """The last one taken while the run is running, and otherwise the one from which it would go on."""
    checkpoints: list[int]
    max_train_steps: int | None
    cause: str | None
    host: str | None
    damaged: list[str]


def read_status(store: Store) -> Status:
    record = read_record(store)
    complete, damaged = [], []
    for step, saved in reversed(find_checkpoints(store).items()):
        try:
            if saved.is_committed:
                saved.manifest()
                complete.append(step)
        except Damaged as error:
            damaged.append(str(error))
    step = max(complete, default=0)
    if record is None:
        if not complete and not damaged:
            raise BadInput(f"There is no run in {store.url()}. Name the --output_dir that `train` was given.")
        return Status("stopped", step, complete, None, None, None, damaged)

    state, cause, host = record.state, record.cause, None
    if state == "finished":
        step = record.step
    elif record.holder and _is_alive(record.holder):
        step, host = max(step, _last_logged_step(store)), record.holder.host
    elif state == "running":
        state, cause = "stopped", "The job was killed, or has lost its way to the output."
    return Status(state, step, complete, record.settings.get("max_train_steps"), cause, host, damaged)


def _is_alive(holder: Holder) -> bool:
    return not holder.is_known_dead() and time.time() < holder.renewed_at + holder.seconds + CLOCK_SKEW


def _last_logged_step(store: Store) -> int:
    if entry := store.list(METRICS).get(METRICS):
        for line in reversed(store.read(METRICS, max(0, entry.size - LAST_ROWS)).splitlines()):
            with suppress(ValueError, TypeError, KeyError):  # the last row may be half written
                return int(json.loads(line)["step"])
    return 0
