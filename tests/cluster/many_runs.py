"""Twenty runs, the blows that their workers take, and what must hold afterwards. Slurm and Kubernetes share these.

As a program, it calls one function where the bucket can be reached, and prints the result.
"""

import hashlib
import json
import os
import random
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import boto3
import psutil
from safetensors.numpy import load

BUCKET = "batch"
LORA = "pytorch_lora_weights.safetensors"
STEPS, BAD = 24, 7
GOOD = [number for number in range(20) if number != BAD]
BLOWS = [("worker", "SIGKILL"), ("worker", "SIGKILL"), ("launcher", "SIGKILL"), ("launcher", "SIGTERM")]
SEED = int(os.environ.get("SOAK_SEED", 0))
PATIENCE = 600


def twenty_runs(model, photos, outputs=f"s3://{BUCKET}"):
    return [
        {
            "pretrained_model_name_or_path": str(model),
            "instance_data_dir": str(photos) + "-missing" * (number == BAD),
            "instance_prompt": f"a photo of toy {number}",
            "output_dir": f"{outputs}/{number}",
            "seed": number,
            "rank": 2 + number % 2,
            "learning_rate": 1e-3,
            "max_train_steps": STEPS,
            "checkpointing_steps": 8,
        }
        for number in range(20)
    ]


def make_bucket():
    """With versions, so that it tells of every write and not only the last."""
    bucket = boto3.resource("s3").create_bucket(Bucket=BUCKET)
    bucket.Versioning().enable()


def disturb():
    """Each blow hits a node at a random moment of a run that has a checkpoint to lose."""
    bucket, chance, due, leaving = boto3.resource("s3").Bucket(BUCKET), random.Random(SEED), 0, set()
    for victim, name in chance.sample(BLOWS, len(BLOWS)):
        deadline = time.monotonic() + PATIENCE
        while True:
            assert time.monotonic() < deadline, "no run began"
            time.sleep(chance.uniform(0.2, 0.8))
            records = {number: json.loads(_read(bucket, f"{number}/.dreamfleet/run.json") or "{}") for number in GOOD}
            finished = sum(record.get("state") == "finished" for record in records.values())
            assert finished < len(GOOD), "the batch ended before the last blow"
            holders = [
                record["holder"]
                for number, record in records.items()
                if finished >= due and record.get("holder") and _has_checkpoint(bucket, number)
            ]
            holder = chance.choice(holders) if holders else None
            launcher = holder and _launcher_of(holder)
            if launcher and launcher not in leaving and (workers := launcher.children()):
                (workers[0] if victim == "worker" else launcher).send_signal(signal.Signals[name])
                leaving |= {launcher} if victim == "launcher" else set()
                due = finished + chance.randint(1, 3)
                break


def _has_checkpoint(bucket, number):
    return any(each.key.endswith("manifest.json") for each in bucket.objects.filter(Prefix=f"{number}/checkpoint-"))


def _launcher_of(holder):
    """A holder's pid is that within its container."""
    for launcher in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            folder = Path(f"/proc/{launcher.pid}")
            pid = re.search(r"NSpid:.*\s(\d+)\n", (folder / "status").read_text())[1]
            if int(pid) == holder["pid"] and holder["pid_space"].endswith(str((folder / "ns/pid").readlink())):
                return launcher
    return None


def evidence():
    bucket = boto3.resource("s3").Bucket(BUCKET)

    def of(number):
        versions = bucket.object_versions.filter(Prefix=f"{number}/.dreamfleet/run.json")
        records = [json.loads(version.get()["Body"].read()) for version in versions][::-1]
        return {
            "records": [[record[key] for key in ("state", "attempt", "first_step")] for record in records],
            "steps": [json.loads(row)["step"] for row in _read(bucket, f"{number}/metrics.jsonl").splitlines()],
            "weights": digest(_read(bucket, f"{number}/{LORA}")),
        }

    return {"runs": list(map(of, GOOD)), "bad": _read(bucket, f"{BAD}/.dreamfleet/refusal.json").decode()}


def _read(bucket, key):
    try:
        return bucket.Object(key).get()["Body"].read()
    except bucket.meta.client.exceptions.NoSuchKey:
        return b""


def digest(lora):
    return hashlib.sha256(b"".join(tensor.tobytes() for _, tensor in sorted(load(lora).items()))).hexdigest()


def assert_as_undisturbed(found, outputs):
    """`found` is the `evidence`, and `outputs` the folder in which the same runs were left in peace."""
    expected = [digest((outputs / str(number) / LORA).read_bytes()) for number in GOOD]
    assert [run["weights"] for run in found["runs"]] == expected and len(set(expected)) == len(GOOD)
    for run in found["runs"]:
        states, attempts, _ = zip(*run["records"], strict=True)
        assert states.index("finished") == len(states) - 1, "a finished run was begun again"
        assert list(attempts) == sorted(attempts), "two nodes held one run"
        assert run["steps"] == list(range(1, STEPS + 1))
    resumed = [run["records"][-1] for run in found["runs"] if run["records"][-1][2]]
    print("The last records of the runs that went on from a checkpoint:", resumed)
    assert resumed, "no blow interrupted a run"
    assert "-missing" in found["bad"]


if __name__ == "__main__":
    print(json.dumps({each.__name__: each for each in (make_bucket, disturb, evidence)}[sys.argv[1]]()))
