"""A real MinIO server, for as long as a `with` block lasts."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

KEY = "dreamfleet-tests"

# Run under the same prefix as the server, whose address may exist only in its own network namespace.
MAKE_BUCKETS = """
import sys, time, boto3, botocore.config
client = boto3.client("s3", config=botocore.config.Config(retries={"total_max_attempts": 1}))
deadline = time.monotonic() + 300
while True:
    try:
        client.list_buckets()
        break
    except Exception:
        if time.monotonic() > deadline:
            raise
        time.sleep(0.2)
for bucket in sys.argv[1:]:
    client.create_bucket(Bucket=bucket)
"""


@contextmanager
def minio(folder, host="127.0.0.1", port=None, buckets=("bucket",), prefix=()):
    """Yields the variables with which a client reaches the server. `prefix` goes before each command: nsenter …"""
    program = shutil.which("minio")
    assert program, "minio is not on PATH: `make test-cluster` installs it"
    address = f"{host}:{port or _free_port()}"
    variables = {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": host,
        "no_proxy": host,
    }
    folder = Path(folder)
    (folder / "data").mkdir(parents=True, exist_ok=True)
    own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": KEY, "HOME": str(folder), "PATH": os.environ["PATH"]}
    own |= dict.fromkeys(("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"), "off")
    command = [*prefix, program, "server", str(folder / "data"), "--address", address, "--quiet"]
    with (folder / "minio.log").open("w") as log:
        server = subprocess.Popen(command, env=own, stdout=log, stderr=log)
    try:
        subprocess.run([*prefix, sys.executable, "-c", MAKE_BUCKETS, *buckets], env=os.environ | variables, check=True)
        yield variables
    finally:
        server.kill()
        server.wait()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
