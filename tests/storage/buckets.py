"""Buckets for tests, each behind a proxy that can be told to misbehave. Import the fixtures that a test needs.

`s3_server` is moto here. tests/cluster repeats the same tests with MinIO in its place.
"""

import http.client
import logging
import math
import re
import secrets
import socket
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import boto3
import pytest

from trainer.base.storage import open_store, rate_limit

CODES = {
    403: "AccessDenied",
    412: "PreconditionFailed",
    429: "TooManyRequests",
    500: "InternalError",
    501: "NotImplemented",
    503: "ServiceUnavailable",
}


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may block, and returns None, a status, "drop", "drop answer" or "cut answer"."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Request)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.multipart_keys = set()

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request on purpose."""


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        fault = self.server.fault(self) if len(body) == length else "drop"
        if fault == "drop":
            return self.hang_up()
        if fault in CODES:
            error = f"<Error><Code>{CODES[fault]}</Code></Error>".encode()
            return self.answer(fault, [("Content-Length", len(error))], b"" if self.command == "HEAD" else error)
        if self.path.endswith("?uploads"):
            self.server.multipart_keys.add(unquote(urlsplit(self.path).path).split("/", 2)[2])
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        if fault == "drop answer":
            return self.hang_up()
        own = ("connection", "transfer-encoding", "content-length")
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in own]
        headers += [("Content-Length", response.getheader("Content-Length", len(content)))]
        self.answer(response.status, headers, content[: len(content) // 2] if fault == "cut answer" else content)
        return self.hang_up() if fault == "cut answer" else None

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def puts(self, fragment):
        return self.command == "PUT" and fragment in self.path

    def log_message(self, *arguments):
        pass


def flaky(random, share):
    """Spoils that share of the requests in every way, but none twice in a row, so that retrying always gets through."""
    spoiled = set()

    def fault(request):
        same = request.command, request.path, request.headers.get("Range")
        if same in spoiled or random.random() > share:
            return spoiled.discard(same)
        spoiled.add(same)
        kind = random.choice(["drop", "drop answer", "cut answer", 500, 503, "delay"])
        return time.sleep(0.2) if kind == "delay" else kind

    return fault


class WriteLimit:
    """A fault that answers as R2 and GCS do to a second write or delete of one key within a second."""

    def __init__(self):
        self.refused, self.writers = [], defaultdict(set)
        self._written_at, self._lock = {}, threading.Lock()

    def __call__(self, request):
        path, query = urlsplit(request.path)[2:4]
        completes_upload = request.command == "POST" and "uploadId" in query
        if not completes_upload and (request.command not in ("PUT", "DELETE") or query):
            return None
        with self._lock:
            if request.command != "DELETE":
                self.writers[path].add(re.search("Credential=([^/]*)", request.headers["Authorization"])[1])
            if time.monotonic() - self._written_at.get(path, -math.inf) < 1:
                self.refused.append(path)
                return 429
            self._written_at[path] = time.monotonic()
        return None


class Outage:
    """A fault that refuses the first of each kind of request that `affects`, but for the first `after` requests."""

    def __init__(self, affects=lambda request: True, after=0):
        self.affects, self.after, self.refused = affects, after, set()

    def __call__(self, request):
        self.after -= 1
        if self.after >= 0 or not self.affects(request) or request.command in self.refused:
            return None
        self.refused.add(request.command)
        return 503


class Bucket:
    def __init__(self, server, proxy):
        self.name = f"bucket-{secrets.token_hex(4)}"
        self.proxy = proxy
        self.client = boto3.client("s3", endpoint_url=server)
        self.client.create_bucket(Bucket=self.name)

    def url(self, path="output"):
        return f"s3://{self.name}/{path}"

    def fill(self, keys):
        """With empty objects. moto takes them far faster through its back door than over HTTP."""
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        moto = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        for key in keys:
            if self.name in moto.buckets:
                moto.put_object(self.name, key, b"")
            else:
                self.client.put_object(Bucket=self.name, Key=key, Body=b"")

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", ()))

    def open_uploads(self):
        """Asked for key by key, since that is the only way in which MinIO tells."""
        listings = (self.client.list_multipart_uploads(Bucket=self.name, Prefix=k) for k in self.proxy.multipart_keys)
        return [upload["Key"] for listing in listings for upload in listing.get("Uploads", ())]


@contextmanager
def proxied_bucket(server):
    with Proxy(server) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield Bucket(server, proxy)
        finally:
            proxy.shutdown()


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty bucket, which this process and those that it starts reach through `bucket.proxy`."""
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_MAX_ATTEMPTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(rate_limit, "WRITE_INTERVAL", 0)  # in this process only: moto and MinIO have no limit
    with proxied_bucket(s3_server) as bucket:
        monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.proxy.url)
        yield bucket


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    """An empty output of either kind."""
    return open_store(tmp_path / "output" if request.param == "folder" else request.getfixturevalue("bucket").url())
