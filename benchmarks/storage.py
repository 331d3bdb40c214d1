"""How fast checkpoints travel, and what they cost the training, each beside its baseline.

    python -m benchmarks.storage upload --gigabytes 4     against the AWS CLI; needs `minio` and `aws` on PATH
    python -m benchmarks.storage stall --gigabytes 12     against DeepSpeed's save_checkpoint; meant for a GPU

This process stays small and measures others, because a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.cluster.minio import minio

UPLOAD = """
import pathlib, sys
from trainer.base.storage import open_store
open_store("s3://bucket").upload("shard", pathlib.Path(sys.argv[1]))
"""


def measured(*command: object, variables: dict[str, str] | None = None) -> dict[str, float]:
    began = time.monotonic()
    with subprocess.Popen(list(map(str, command)), env=os.environ | (variables or {})) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command[0]} failed")
    cpu = usage.ru_utime + usage.ru_stime
    return {"seconds": time.monotonic() - began, "cpu_seconds": cpu, "peak_mib": usage.ru_maxrss / 1024}


def in_worker(*arguments: object) -> dict[str, float]:
    return measured(sys.executable, "-m", "benchmarks.storage_worker", *arguments)


def upload(folder: Path, gigabytes: float, rounds: int) -> list[dict[str, Any]]:
    """At the full size and at a quarter of it, to show whether memory depends on the size. Medians of the rounds."""
    rows = []
    with minio(folder / "minio") as variables:
        variables |= {"AWS_CONFIG_FILE": os.devnull}
        for size in (gigabytes / 4, gigabytes):
            rows.append({"what": "save, restore", "gigabytes": size, **in_worker("round-trip", folder, size)})
            (file,) = folder.glob("shard-*")
            commands = {
                "upload, ours": (sys.executable, "-c", UPLOAD, file),
                "upload, aws s3 cp": ("aws", "s3", "cp", "--only-show-errors", file, "s3://bucket/shard"),
            }
            runs: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
            for number in range(rounds):
                for name in sorted(commands, reverse=bool(number % 2)):  # in turns, so that drift hits both alike
                    os.sync()
                    runs[name].append(measured(*commands[name], variables=variables))
            for name, results in runs.items():
                medians = {key: statistics.median(result[key] for result in results) for key in results[0]}
                rate = file.stat().st_size / 1e6 / medians["seconds"]
                rows.append({"what": name, "gigabytes": size, **medians, "mb_per_second": rate})
            file.unlink()
    return rows


def stall(folder: Path, gigabytes: float, rounds: int) -> list[dict[str, Any]]:
    in_worker("stall", folder, gigabytes, rounds)
    return json.loads((folder / "stall.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["upload", "stall"])
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", help="A folder on the disk to measure (default: the temporary folder).")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        benchmark = upload if arguments.benchmark == "upload" else stall
        rows = benchmark(Path(folder), arguments.gigabytes, arguments.rounds)
    for row in rows:
        print(f"{row.pop('what'):<34}", *(f"{key}={value:.2f}" for key, value in row.items()))


if __name__ == "__main__":
    main()
