"""From the job's cause to this launcher's last line and exit code."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..config.groups.cluster import ClusterSettings
from .outcome import Kind, Outcome
from .placement import Placement
from .rendezvous import Rendezvous
from .signals import StopFlag

log = logging.getLogger(__name__)


@contextmanager
def coordinated(placement: Placement, settings: ClusterSettings, stop: StopFlag, purpose: str) -> Iterator[Rendezvous]:
    """Whatever ends the block on any node ends it on all, and leaves it as the `Failure` that this node exits with."""
    rendezvous = Rendezvous(placement, settings, stop, purpose)
    try:
        try:
            yield rendezvous
        except Exception as error:
            rendezvous.note(error)
        cause = rendezvous.conclude()
    finally:
        rendezvous.close()
    record(cause, settings.outcome_file)
    shown = _seen_from_here(cause, rendezvous.outcome)
    if shown.details:
        print(shown.details, end="", file=sys.stderr, flush=True)
    if rendezvous.has_abandoned_work:  # at exit Python would wait for its thread pools, and so for a whole download
        deadline = threading.Timer(2, os._exit, [shown.code])
        deadline.daemon = True
        deadline.start()
    if failure := shown.error():
        raise failure


def record(cause: Outcome, outcome_file: str | None) -> None:
    """Written in place, not renamed: Kubernetes mounts its termination log as a single file."""
    if not outcome_file:
        return
    line = " ".join((cause.text or "Finished.").split())[:1000]
    try:
        if _holds_something_else(file := Path(outcome_file)):
            log.warning("--outcome_file %s holds something else than an outcome, and is left as it is.", outcome_file)
        else:
            file.write_text(f"{cause.code} {line}\n", encoding="utf-8", errors="replace")
    except OSError as error:
        log.warning("Cannot write --outcome_file %s: %s", outcome_file, error.strerror)


def _holds_something_else(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return not re.match(rb"\d+ |\s*$", stream.read(16))


def _seen_from_here(cause: Outcome, own: Outcome) -> Outcome:
    """Bad input is every node's. A crash is its own node's, and the others have merely lost a peer."""
    if own.kind is cause.kind and own.message:
        return own
    if cause.kind is Kind.FAILED and cause.origin:
        return replace(cause, kind=Kind.LOST, details="")
    return replace(cause, details="")
