"""Which settings a batch last brought to an output, so that it knows an ended run again without reading its photos."""

import hashlib

from ..base.storage.store import Store, read_if_present
from ..config import Settings
from ..config.groups.cluster import ClusterSettings
from .output import EXPORT_MARKERS
from .record import Record

REQUEST = ".dreamfleet/request"


def note_request(store: Store, settings: Settings) -> None:
    if read_if_present(store, REQUEST) != _digest(settings):
        store.write(REQUEST, _digest(settings))


def has_ended(store: Store, record: Record, settings: Settings) -> bool:
    """Whether the run has finished, or has failed, with these very settings."""
    if record.state not in ("finished", "failed") or read_if_present(store, REQUEST) != _digest(settings):
        return False
    return record.state == "failed" or any(marker in store.list(marker) for marker in reversed(EXPORT_MARKERS))


def _digest(settings: Settings) -> bytes:
    asked = settings.model_dump_json(exclude_unset=True, exclude={"work_dir", *ClusterSettings.model_fields})
    return hashlib.sha256(asked.encode()).hexdigest().encode()
