"""How a run stands, as seen from outside."""

from datetime import UTC, datetime
from typing import Literal, NamedTuple

from ..base.errors import BadInput
from ..base.storage.store import Store
from .catalog import find_checkpoints
from .liveness import is_alive
from .manifest import Damaged
from .pulse import last_logged_step, read_pulse
from .record import Record, State, read_record
from .refusal import read_refusal


class NoRun(BadInput):
    """No job has left anything in the output."""


class Status(NamedTuple):
    """These names are keys of `status --json`."""

    state: State | Literal["refused", "absent", "unknown", "waiting"]
    step: int
    """The last one taken while the run is running, and otherwise the one from which it would go on."""
    checkpoints: list[int]
    max_train_steps: int | None
    cause: str | None
    host: str | None
    damaged: list[str]
    refusal: str | None = None
    """Why the last job that came for this output was turned away, whatever an earlier one left there."""
    started_at: str | None = None
    updated_at: str | None = None
    seconds: float | None = None
    gpu_seconds: float | None = None


def read_status(store: Store) -> Status:
    record = read_record(store)
    refusal = read_refusal(store, record)
    cause = refusal.cause if refusal else None
    complete, damaged = _checkpoints(store, record.complete if record else [])
    status = Status("stopped", max(complete, default=0), complete, None, None, None, damaged, cause)
    if record:
        return _with_record(status, store, record)
    if complete or damaged:
        return status
    if refusal:
        return status._replace(state="refused", cause=refusal.cause, updated_at=_moment(refusal.refused_at))
    raise NoRun(f"There is no run in {store.url()}. Name the --output_dir that `train` was given.")


def _checkpoints(store: Store, known: list[str]) -> tuple[list[int], list[str]]:
    complete, damaged = [], []
    for step, saved in reversed(find_checkpoints(store).items()):
        try:
            if saved.is_committed:
                if saved.version not in known:
                    saved.manifest()
                complete.append(step)
        except Damaged as error:
            damaged.append(str(error))
    return complete, damaged


def _with_record(status: Status, store: Store, record: Record) -> Status:
    pulse = read_pulse(store)
    status = status._replace(
        state=record.state, cause=record.cause, max_train_steps=record.settings.get("max_train_steps")
    )
    if record.state == "finished":
        status = status._replace(step=record.step)
    elif record.holder and is_alive(record.holder):
        status = status._replace(step=max(status.step, pulse.step, last_logged_step(store)), host=record.holder.host)
    elif record.state == "running":
        status = status._replace(state="stopped", cause="The job was killed, or has lost its way to the output.")
    if not pulse.shifts:
        return status
    return status._replace(
        started_at=_moment(pulse.shifts[0].started_at),
        updated_at=_moment(pulse.shifts[-1].started_at + pulse.shifts[-1].seconds),
        seconds=round(sum(shift.seconds for shift in pulse.shifts), 1),
        gpu_seconds=round(sum(shift.seconds * shift.gpus for shift in pulse.shifts), 1),
    )


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
