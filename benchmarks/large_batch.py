"""How long `dreamfleet status` takes over a thousand finished runs, in a MinIO on this machine.

python -m benchmarks.large_batch --runs 1000
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.minio import minio
from trainer.base.storage import open_store

from .long_batch import write_runs

DREAMFLEET = (sys.executable, "-m", "trainer")


def finished_runs(folder: Path, count: int) -> Path:
    """One is trained, and the others are copies of it."""
    file = write_runs(folder, 1)
    shared = json.loads(file.read_text()) | {"output_dir": "s3://bucket/{seed}"}
    file.write_text(json.dumps(shared))
    subprocess.run([*DREAMFLEET, "batch", file, "--cpu"], check=True)
    bucket = open_store("s3://bucket")
    files = {key.removeprefix("0/"): bucket.read(key) for key in bucket.list("0/")}

    def copy(seed: int) -> None:
        for name, content in files.items():
            bucket.write(f"{seed}/{name}", content)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(copy, range(1, count)))
    file.write_text(json.dumps(shared | {"runs": [shared["runs"][0] | {"seed": seed} for seed in range(count)]}))
    return file


def time_status(file: Path) -> dict[str, object]:
    began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    printed = subprocess.run([*DREAMFLEET, "status", file, "--json"], check=True, stdout=subprocess.PIPE).stdout
    seconds, after = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"counts": json.loads(printed)["counts"], "seconds": round(seconds, 1), "cpu_seconds": round(cpu_seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_batch", description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000)
    count = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder, minio(Path(folder, "minio")) as variables:
        for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
            os.environ.pop(name, None)
        os.environ.update(variables)
        print(json.dumps(time_status(finished_runs(Path(folder), count))))


if __name__ == "__main__":
    main()
