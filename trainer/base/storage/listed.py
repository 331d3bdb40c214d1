"""Looking into a thousand outputs in a bucket. One listing of all says which of their files are worth a request."""

from bisect import bisect_left
from collections.abc import Sequence

from ..errors import Failure
from .s3 import S3Store
from .store import Entry

KEYS_EACH = 40
"""The listing ends after so many for each store, since the bucket may hold much else."""


class ListedStore(S3Store):
    """For reading. Once a file is seen to have changed since the listing, the bucket is asked about all of them."""

    def __init__(self, store: S3Store, files: dict[str, Entry]) -> None:
        self.bucket, self.prefix, self.client = store.bucket, store.prefix, store.client
        self._files: dict[str, Entry] | None = files

    def list(self, prefix: str = "") -> dict[str, Entry]:
        if self._files is None:
            return super().list(prefix)
        return {key: entry for key, entry in self._files.items() if key.startswith(prefix)}

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        if self._files is None or start or stop is not None:
            return super().read(key, start, stop)
        if key not in self._files:
            raise FileNotFoundError(self.url(key))
        if not self._files[key].size:
            return b""
        with self._errors(key):
            content, version = self._get(key)
        if version != self._files[key].version:
            self._files = None
        return content


def listed_together(stores: Sequence[S3Store]) -> list[S3Store]:
    """They are of one bucket. Those that the listing did not reach stay as they are."""
    common, limit = stores[0].prefix, KEYS_EACH * len(stores)
    while not all(store.prefix.startswith(common) for store in stores):
        common = common[:-1]
    try:
        files = _first_keys(stores[0], common, limit)
    except Failure:  # a policy may allow each output to be listed, and not their parent
        return list(stores)
    keys = sorted(files)
    is_whole, is_ordered = len(keys) < limit, keys == list(files)

    def listed(store: S3Store) -> S3Store:
        start, stop = bisect_left(keys, store.prefix), bisect_left(keys, store.prefix + chr(0x10FFFF))
        if not (is_whole or (is_ordered and stop < len(keys))):
            return store
        own = (key for key in keys[start:stop] if not key.endswith("/"))
        return ListedStore(store, {key.removeprefix(store.prefix): files[key] for key in own})

    return list(map(listed, stores))


def _first_keys(store: S3Store, prefix: str, limit: int) -> dict[str, Entry]:
    with store._errors(""):
        pages = store.client.get_paginator("list_objects_v2").paginate(
            Bucket=store.bucket, Prefix=prefix, PaginationConfig={"MaxItems": limit}
        )
        items = (item for page in pages for item in page.get("Contents", ()))
        return {item["Key"]: Entry(item["Size"], item.get("ETag", str(item["LastModified"]))) for item in items}
