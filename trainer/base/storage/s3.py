"""A store in an S3 bucket. It keeps to what MinIO, Ceph, R2 and GCS do as AWS does."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import botocore.exceptions as botocore_errors
import botocore.session
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import Loader
from botocore.parsers import ResponseParserError
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
from s3transfer.manager import TransferManager
from urllib3.exceptions import HTTPError

from ..errors import Failure
from .folder import replacing
from .rate_limit import rate_limited
from .store import Denied, Entry, Unreachable, read_if_present

log = logging.getLogger(__name__)

LOADER = Loader()
"""Shared between clients: parsing the service's description is nearly all the cost of making one."""

PART = 32 << 20
THREADS = 10
ATTEMPTS = 5
READ_TIMEOUT = 60
UPLOADS = ".dreamfleet/uploads/"
"""An empty object here names each multipart upload in progress, because MinIO lists them only by their exact key."""

RACE_LOST = ("ConditionalRequestConflict", "NoSuchKey")
CONDITION_FAILED = ("PreconditionFailed", "NotImplemented", "InvalidArgument", "InvalidRequest")
BROKEN_BODY = (
    botocore_errors.ResponseStreamingError,
    botocore_errors.IncompleteReadError,
    botocore_errors.ReadTimeoutError,
)
MISCONFIGURED = (
    botocore_errors.NoCredentialsError,
    botocore_errors.PartialCredentialsError,
    botocore_errors.ProfileNotFound,
    botocore_errors.ConfigParseError,
    botocore_errors.ParamValidationError,
    botocore_errors.InvalidRegionError,
    botocore_errors.InvalidMaxRetryAttemptsError,
)
PASSING = ("RequestTimeout", "IncompleteBody", "NoSuchUpload", "SlowDown", "XAmzContentSHA256Mismatch", "BadDigest")


class S3Store:
    def __init__(self, bucket: str, prefix: str) -> None:
        self.bucket = bucket
        self.prefix = prefix
        retries: Any = {"mode": "standard"}
        if "AWS_MAX_ATTEMPTS" not in os.environ:
            retries["total_max_attempts"] = ATTEMPTS
        session = botocore.session.get_session()
        session.register_component("data_loader", LOADER)
        config = Config(
            retries=retries,
            connect_timeout=10,
            read_timeout=READ_TIMEOUT,
            max_pool_connections=2 * THREADS,
            tcp_keepalive=True,
            # Some services reject the checksums that botocore adds by default. Checkpoints carry their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._errors(""):
            try:
                self.client: Any = session.create_client("s3", config=config)
            except ValueError:
                raise Denied(
                    "AWS_ENDPOINT_URL must be like https://HOST:PORT, and AWS_MAX_ATTEMPTS a number."
                ) from None
        events: Any = self.client.meta.events  # the stubs do not know that a handler may answer
        events.register("needs-retry.s3.GetObject", _retry_broken_error)

    def url(self, key: str = "") -> str:
        return f"s3://{self.bucket}/{self.prefix}{key}".rstrip("/")

    def list(self, prefix: str = "") -> dict[str, Entry]:
        with self._errors(prefix):
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=self.prefix + prefix
            )
            return {
                item["Key"].removeprefix(self.prefix): Entry(item["Size"], item.get("ETag", str(item["LastModified"])))
                for page in pages
                for item in page.get("Contents", ())
                if not item["Key"].endswith("/")  # consoles make empty objects to stand for folders
            }

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        extent = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
        with self._errors(key):
            try:
                return self._get(key, **extent)[0]
            except ClientError as error:
                if _code(error) == "InvalidRange":
                    return b""
                raise

    def _get(self, key: str, **arguments: str) -> tuple[bytes, str]:
        # botocore retries a request, but not a body that breaks off.
        attempts = ATTEMPTS
        while True:
            answer = self.client.get_object(**self._address(key), **arguments)
            try:
                return answer["Body"].read(), answer.get("ETag", "")
            except BROKEN_BODY:
                if not (attempts := attempts - 1):
                    raise

    def write(self, key: str, content: bytes) -> None:
        with rate_limited(self.url(key)):
            self._put(key, content)

    def _put(self, key: str, content: bytes) -> None:
        with self._errors(key):
            self.client.put_object(**self._address(key), Body=content)

    def swap(self, key: str, expected: bytes | None, content: bytes) -> bool:
        with rate_limited(self.url(key), inherited=expected is not None):
            return self._swap(key, expected, content)

    def _swap(self, key: str, expected: bytes | None, content: bytes) -> bool:
        try:
            with self._errors(key):
                found, tag = self._get(key)
            condition = {"IfMatch": tag}
        except FileNotFoundError:
            found, condition = None, {"IfNoneMatch": "*"}
        if found != expected:
            return False
        with self._errors(key):
            try:
                self.client.put_object(**self._address(key), Body=content, **condition)
            except ClientError as error:
                if _code(error) in RACE_LOST:
                    return False
                if _code(error) not in CONDITION_FAILED:
                    raise
                if (found := read_if_present(self, key)) != expected:
                    return found == content  # an answer was lost, and botocore's second attempt met its first
                self._put(key, content)  # the service cannot do conditions, so comparing is all that there is
        return True

    def upload(self, key: str, file: Path) -> None:
        if file.stat().st_size < PART:
            with rate_limited(self.url(key)):
                self._put(key, file.read_bytes())  # a snapshot: logs grow while they are sent
            return
        self.write(UPLOADS + key, b"")
        with rate_limited(self.url(key)), self._errors(key), self._transfers() as transfers:
            transfers.upload(str(file), self.bucket, self.prefix + key).result()
        self._abort_uploads(key)

    def download(self, key: str, file: Path) -> None:
        with replacing(file) as unfinished, self._errors(key), self._transfers() as transfers:
            transfers.download(self.bucket, self.prefix + key, str(unfinished)).result()

    def _transfers(self) -> TransferManager:
        # Not `client.upload_file`, which on some machines switches to a native client that ignores the endpoint.
        config = TransferConfig(multipart_threshold=PART, multipart_chunksize=PART, max_concurrency=THREADS)
        return TransferManager(self.client, config)

    def delete(self, keys: Iterable[str]) -> None:
        # One request a key: the bulk call needs a checksum on which the services disagree.
        def delete(key: str) -> None:
            try:
                with rate_limited(self.url(key)), self._errors(key):
                    self.client.delete_object(**self._address(key))
            except FileNotFoundError:
                pass

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(delete, keys))

    def sweep(self) -> None:
        for marker in self.list(UPLOADS):
            self._abort_uploads(marker.removeprefix(UPLOADS))

    def _abort_uploads(self, key: str) -> None:
        """Abandoned parts are billed until they are aborted. Even a successful upload can leave some, by a retry."""
        try:
            with self._errors(key):
                listed = self.client.list_multipart_uploads(Bucket=self.bucket, Prefix=self.prefix + key)
                for upload in listed.get("Uploads", ()):
                    if upload["Key"] == self.prefix + key:
                        self.client.abort_multipart_upload(**self._address(key), UploadId=upload["UploadId"])
            self.delete([UPLOADS + key])
        except Failure as error:  # the marker stays, for the next sweep
            log.debug("Could not look for abandoned uploads: %s", error)

    def _address(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    @contextmanager
    def _errors(self, key: str) -> Iterator[None]:
        url = self.url(key)
        try:
            yield
        except ClientError as error:
            raise _refusal(error, url) from None
        except MISCONFIGURED as error:
            raise Denied(
                f"Cannot use {url}: {error}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from None
        except (BotoCoreError, RetriesExceededError, S3DownloadFailedError, HTTPError, ResponseParserError) as error:
            cause = re.sub(r"//[^/\s]*@", "//", str(error))  # an endpoint or a proxy may come with a password
            raise Unreachable(f"Cannot reach {url}: {cause}. Check the network and AWS_ENDPOINT_URL.") from None


def _retry_broken_error(response: Any, attempts: int, **_: Any) -> float | None:
    """The pause before asking again, if an error's body broke off. botocore would report it without its code."""
    if response is None or (answer := response[0]).status_code < 300 or attempts >= ATTEMPTS:
        return None
    return 0.1 if len(answer.content) < int(answer.headers.get("Content-Length", 0)) else None


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _refusal(error: ClientError, url: str) -> Exception:
    code, status = _code(error), error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    if code in ("NoSuchKey", "404"):
        return FileNotFoundError(url)
    if code == "NoSuchBucket":
        return Denied(f"The bucket of {url} does not exist. Create it, or check its name and AWS_ENDPOINT_URL.")
    if not 300 <= status < 500 or status in (408, 409, 429) or code in PASSING:
        return Unreachable(f"Cannot reach {url}: the service answers {status} ({code}). Try again later.")
    return Denied(
        f"Access to {url} is denied ({code}). Check the credentials, the region and AWS_ENDPOINT_URL. "
        "Inputs need s3:ListBucket and s3:GetObject; an output also s3:PutObject and s3:DeleteObject."
    )
