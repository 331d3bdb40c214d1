"""The tests of tests/storage that use a bucket, again on a real MinIO, and those that are too slow for there."""

import inspect
import signal
import time

import pytest

from tests.storage import test_checkpoints, test_claim, test_resuming, test_stores
from tests.storage.buckets import bucket  # noqa: F401
from tests.storage.test_claim import clock, status  # noqa: F401
from tests.storage.test_stores import large_file  # noqa: F401
from tests.storage.toy import toy_job  # noqa: F401
from trainer.base.storage import open_store

from .minio_fixture import s3_server  # noqa: F401

globals().update(
    (name, test)
    for module in (test_stores, test_claim, test_checkpoints, test_resuming)
    for name, test in vars(module).items()
    if name.startswith("test_") and {"bucket", "store"} & set(inspect.signature(test).parameters)
)


@pytest.fixture
def store(request):
    return open_store(request.getfixturevalue("bucket").url())


def test_a_save_may_outlast_the_30_seconds_that_other_launchers_allow(request, settings, tmp_path):
    place = request.getfixturevalue("bucket")
    test_resuming.stop_during_a_slow_save(place, settings, tmp_path, "launcher", signal.SIGTERM, lambda: time.sleep(32))
