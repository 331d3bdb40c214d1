"""Opening a thousand locations: those in one bucket share a client, and so its credentials and connections."""

import copy
import functools
from typing import Any

from .locations import is_remote, open_store
from .store import Store


def open_one_of_many(location: str) -> Store:
    if not is_remote(location):
        return open_store(location)
    bucket, _, prefix = location[len("s3://") :].partition("/")
    store = copy.copy(_bucket(bucket))
    store.prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
    return store


@functools.cache
def _bucket(name: str) -> Any:
    return open_store(f"s3://{name}")
