"""Why a job never began, for whoever has only its output to ask. It lies beside the record, which may be another's."""

import logging
import time

from pydantic import ValidationError

from ..base.errors import Failure
from ..base.storage import open_store
from ..base.storage.store import Store, read_if_present
from ..base.threads import in_background
from .liveness import is_alive
from .manifest import Stored
from .record import Record, read_record

log = logging.getLogger(__name__)

OURS = ".dreamfleet/"
REFUSAL = f"{OURS}refusal.json"
PATIENCE = 10.0
"""Seconds. The cause may well be that the output cannot be reached."""


class Refusal(Stored):
    cause: str
    refused_at: float
    attempt: int
    """The record's at that time. The next attempt makes this refusal history."""


def store_refusal(output_dir: str, cause: str) -> None:
    """Where that is possible and harms nobody: not among a user's files, and not beside a job that is running."""

    def write() -> None:
        store = open_store(output_dir)
        record = read_record(store)
        if record and (record.cause == cause or (record.holder and is_alive(record.holder))):
            return
        if store.list(OURS) or not store.list():
            printable = cause.encode(errors="replace").decode()
            refusal = Refusal(cause=printable, refused_at=time.time(), attempt=record.attempt if record else 0)
            store.write(REFUSAL, refusal.model_dump_json(indent=2).encode())

    try:
        in_background(write).result(PATIENCE)
    except (Failure, OSError, ValueError, RuntimeError) as error:
        log.debug("Could not store the refusal: %r", error)


def read_refusal(store: Store, record: Record | None) -> Refusal | None:
    try:
        refusal = Refusal.model_validate_json(read_if_present(store, REFUSAL) or b"")
    except ValidationError:
        return None
    return refusal if refusal.attempt == (record.attempt if record else 0) else None


def withdraw_refusal(store: Store) -> None:
    """For a job that finds its run finished, and so makes no attempt."""
    try:
        if store.list(REFUSAL):
            store.delete([REFUSAL])
    except Failure as error:
        log.debug("Could not withdraw the refusal: %s", error)
