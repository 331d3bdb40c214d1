"""Opening a thousand locations: those in one bucket share a client, and so its credentials and connections."""

import copy
import functools
from collections.abc import Iterable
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


def open_many_to_read(locations: Iterable[str]) -> dict[str, Store]:
    """As they are now: a file that appears later may go unseen."""
    stores: dict[str, Any] = {location: open_one_of_many(location) for location in locations}
    remote = list(filter(is_remote, stores))
    for bucket in {stores[location].bucket for location in remote}:
        from .listed import listed_together  # which needs boto3

        inside = [location for location in remote if stores[location].bucket == bucket]
        stores.update(zip(inside, listed_together([stores[location] for location in inside]), strict=True))
    return stores


@functools.cache
def _bucket(name: str) -> Any:
    return open_store(f"s3://{name}")
