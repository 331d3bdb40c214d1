"""One writer at a time. No clock is compared with another: a lease is over when it is seen not to be renewed."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from ..base.errors import BadInput, Failure, Stopped
from ..base.storage.store import Store, read_if_present
from ..base.threads import Flag
from .record import RECORD, Holder, Record

log = logging.getLogger(__name__)

SECONDS = 20.0
RENEWALS = 5
"""In the time that a lease lasts."""
TERMS_TO_WAIT = 2
"""A replacement often starts a little before the job that it replaces is told to stop."""

Check = Callable[[Record | None], None]
"""Sees the record each time that it is read before the lease is taken, and may give up by raising."""


class Lease:
    def __init__(self, store: Store, stop: Flag, check: Check | None = None) -> None:
        self.check = check
        self.store = store
        self.stop = stop
        self.lost = threading.Event()
        self._holder = Holder.this_process(secrets.token_hex(8), SECONDS)
        self._released = threading.Event()
        self._writing = threading.Lock()

    def acquire(self, store: Store, begin: Callable[[Record | None], Record | None]) -> Record | None:
        """Wait until the output is free, then store and hold what `begin` makes of its record, unless that is None.

        `store` is the same place as the lease's own, and may wait out an outage, which a renewal must not.
        """
        while True:
            content = self._wait_until_free(store)
            record = begin(Record.decode(content))
            if record is None:
                return None
            record = record.model_copy(update={"holder": self._renewed()})
            if store.swap(RECORD, content, record.encode()):
                self._record = record
                threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()
                return record

    def amend(self, **changes: Any) -> None:
        """Change the record, from its next renewal or its release on."""
        self._record = self._record.model_copy(update=changes)

    def release(self, **outcome: Any) -> None:
        self.stop_renewing()
        with self._writing:
            self._write(holder=None, **outcome)

    def stop_renewing(self) -> None:
        self._released.set()

    def _wait_until_free(self, store: Store) -> bytes | None:
        seen: bytes | None = None
        arrived = changed = time.monotonic()
        while True:
            asked = time.monotonic()
            content = read_if_present(store, RECORD)
            record = Record.decode(content)
            if self.check:
                self.check(record)
            holder = record.holder if record else None
            if holder is None or holder.is_known_dead():
                return content
            who = f"{self.store.url()} is held by process {holder.pid} on {holder.host}"
            if seen is None:
                log.info("%s. If that job is gone, this one takes over in %.0f s.", who, holder.seconds)
            if content != seen:
                seen, changed = content, time.monotonic()
                if holder.stopping:
                    arrived = changed
                elif changed - arrived > TERMS_TO_WAIT * holder.seconds:
                    raise BadInput(f"{who}, which is still running. Stop that job, or choose another --output_dir.")
            elif asked - changed > holder.seconds:
                return content
            if self.stop.is_set():
                raise Stopped("Stopped while waiting for another job to leave the output.")
            time.sleep(min(1.0, holder.seconds / RENEWALS / 2))

    def _renewed(self) -> Holder:
        return self._holder.model_copy(update={"renewed_at": time.time(), "stopping": self.stop.is_set()})

    def _keep_renewing(self) -> None:
        while not self.lost.is_set() and not self._released.wait(self._holder.seconds / RENEWALS):
            with self._writing:
                try:
                    if not self._released.is_set():
                        self._write(holder=self._renewed())
                except Failure as error:  # training goes on through an outage, and the workers report it
                    log.debug("Could not renew the lease: %s", error)

    def _write(self, **changes: Any) -> None:
        # Read first: a write that seemed to fail may have arrived.
        while not self.lost.is_set():
            content = read_if_present(self.store, RECORD)
            record = Record.decode(content)
            if record and (record.holder is None or record.holder.token != self._holder.token):
                self.lost.set()
            elif self.store.swap(RECORD, content, self._record.model_copy(update=changes).encode()):
                return
