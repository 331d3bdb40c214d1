"""What a batch last asked of an output, so that it knows an ended run again without reading its photos."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..base.errors import BadInput
from ..base.storage import is_remote
from ..base.storage.many import open_one_of_many
from ..base.storage.store import Store, read_if_present
from ..config import Settings
from ..config.groups.cluster import ClusterSettings
from .output import EXPORT_MARKERS
from .record import Record

REQUEST = ".dreamfleet/request"


def note_request(store: Store, settings: Settings) -> None:
    request = _digest(settings) + _photos_digest(settings)
    if read_if_present(store, REQUEST) != request:
        store.write(REQUEST, request)


def has_ended(store: Store, record: Record, settings: Settings) -> bool:
    """Whether the run has finished, or has failed, with these very settings, and on these photos if any are left."""
    if record.state not in ("finished", "failed"):
        return False
    if not (read_if_present(store, REQUEST) or b"").startswith(_digest(settings) + _photos_digest(settings)):
        return False
    return record.state == "failed" or any(marker in store.list(marker) for marker in reversed(EXPORT_MARKERS))


def _digest(settings: Settings) -> bytes:
    asked = settings.model_dump_json(exclude_unset=True, exclude={"work_dir", *ClusterSettings.model_fields})
    return hashlib.sha256(asked.encode()).hexdigest().encode()


def _photos_digest(settings: Settings) -> bytes:
    """Of their listing alone. Empty if they are gone."""
    files = [file for subject in settings.each_subject() for file in _listing(subject.instance_data_dir or "")]
    return hashlib.sha256(ascii(files).encode()).hexdigest().encode() if files else b""


def _listing(location: str) -> Iterator[tuple[object, ...]]:
    """Of a folder or an archive. A local file counts by its size, since each node may have a copy of its own."""
    path = location.rstrip("/") if is_remote(location) else str(Path(location).expanduser().absolute())
    parent, _, name = path.rpartition("/")
    with suppress(BadInput):
        for key, entry in open_one_of_many(f"{parent}/").list(name).items():
            if key.partition("/")[0] == name:
                yield key, entry if is_remote(location) else entry.size
