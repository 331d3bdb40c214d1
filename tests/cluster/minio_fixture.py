import pytest

from .minio import minio


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    """Takes moto's place behind the fixtures of tests/storage/buckets.py."""
    with minio(tmp_path_factory.mktemp("minio"), buckets=()) as variables:
        yield variables["AWS_ENDPOINT_URL"]
