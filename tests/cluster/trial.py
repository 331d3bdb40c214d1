"""One test's job on the two hosts: its config file, its output in the bucket, and the programs that run it."""

import json
import shlex
import sys
from pathlib import Path

from tests.cluster.hosts import write_program
from tests.launcher import stage

VENV = Path(sys.executable).parents[1]
ENTRYPOINT = Path(__file__).parents[2] / "entrypoint.py"
WORKERS = {"puppet": stage.HERE / "puppet.py", "pausing": Path(__file__).with_name("pausing_worker.py")}

HASH_EXPORT = """
import boto3, hashlib, sys
client, prefix = boto3.client("s3"), sys.argv[1]
for entry in client.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", ()):
    content = client.get_object(Bucket="bucket", Key=entry["Key"])["Body"].read()
    print(entry["Key"].removeprefix(prefix), hashlib.sha256(content).hexdigest())
"""


class Trial:
    def __init__(self, hosts, folder, model, photos):
        self.hosts, self.folder, self.config = hosts, folder, folder / "job.yaml"
        self.puppets = stage.Puppets(folder / "stage")
        settings = {
            "pretrained_model_name_or_path": str(model),
            "instance_data_dir": str(photos),
            "instance_prompt": "a photo of sks toy",
            "output_dir": f"s3://bucket/{folder.name}",
            "work_dir": str(hosts.scratch / "work"),
            "zero_stage": 3,
            "max_train_steps": 6,
            "learning_rate": 1e-3,
        }
        self.config.write_text(json.dumps(settings))

    def venv(self, worker, puppets=None):
        """A virtual environment whose `dreamfleet` is the real launcher with other workers."""
        folder = (puppets or self.puppets).folder
        command = shlex.join(map(str, [sys.executable, "-P", stage.HERE / "standin.py", WORKERS[worker]]))
        if not (program := folder / worker / "bin/dreamfleet").exists():
            write_program(program, f'#!/bin/sh\nSTAGE={shlex.quote(str(folder))} exec {command} "$@"\n')
        return folder / worker

    def stored(self):
        """The hash of each object under the output."""
        lines = self.hosts.run(sys.executable, "-c", HASH_EXPORT, f"{self.folder.name}/").splitlines()
        return dict(map(str.split, lines))

    def weights(self):
        stored = self.stored()
        assert "model_index.json" in stored
        return stored["transformer/diffusion_pytorch_model.safetensors"]
