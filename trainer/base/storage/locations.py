"""From what the user wrote to a store."""

import re
from pathlib import Path

from ..errors import BadInput
from .folder import FolderStore
from .store import Store

URL = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)", re.IGNORECASE | re.DOTALL)


def is_remote(location: str | Path) -> bool:
    return str(location).lower().startswith("s3://")


def open_store(location: str | Path) -> Store:
    """Nothing is created or contacted until the store is used."""
    url = URL.fullmatch(str(location))
    if url is None:
        if not str(location).strip() or str(location).lower().startswith("s3:"):
            raise BadInput(f"{str(location)!r} is not a location. Name a folder, or s3://BUCKET/PATH.")
        return FolderStore(Path(location).expanduser().resolve())
    if not is_remote(location):
        raise BadInput(
            f"{url[1]}:// locations are not supported. Use a folder or s3://BUCKET/PATH; "
            "for a service other than AWS, also set AWS_ENDPOINT_URL."
        )
    bucket, _, prefix = url[2].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise BadInput("An s3:// location needs a bucket's name, and no credentials or port: s3://BUCKET/PATH.")
    try:
        from .s3 import S3Store
    except ModuleNotFoundError as error:
        raise BadInput(f"{location} needs {error.name}, which is not installed. Run `pip install boto3`.") from None
    return S3Store(bucket, "".join(f"{part}/" for part in prefix.split("/") if part))
