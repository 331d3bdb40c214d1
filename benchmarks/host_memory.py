"""Each worker's peak host memory in a Flux job on one node, beside the plan's, with every rank encoding prompts.

python -m benchmarks.host_memory --model DIR --photos DIR 1 4
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from trainer.cluster.gpus import visible_gpus


def peaks(command: list[str]) -> list[float]:
    """In GiB, as the kernel counts them, for the launcher's workers."""
    found = {}
    with subprocess.Popen(command) as launcher:
        while launcher.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for child in psutil.Process(launcher.pid).children():
                    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
                    if peak and "trainer.worker" in child.cmdline():
                        found[child.pid] = round(int(peak[1]) / 2**20, 2)
            time.sleep(0.05)
    if launcher.returncode:
        raise SystemExit(launcher.returncode)
    return list(found.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_memory", description=__doc__.splitlines()[0])
    parser.add_argument("ranks", type=int, nargs="+")
    parser.add_argument("--model", required=True, help="as `python -m benchmarks.architectures` writes it")
    parser.add_argument("--photos", required=True)
    options = parser.parse_args()
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            subjects = [{"instance_data_dir": options.photos, "instance_prompt": f"dog {n}"} for n in range(4)]
            flags = [
                *("--pretrained_model_name_or_path", options.model, "--subjects", json.dumps(subjects)),
                *("--output_dir", f"{folder}/output", "--work_dir", folder, "--nproc_per_node", str(ranks)),
                *("--rank", "16", "--resolution", "256", "--max_train_steps", "2", "--compile", "off"),
                *("--mixed_precision", "fp16"),  # not the files' precision, so that no rank can merely map them
                f"--share_gpus={ranks > len(visible_gpus())}",
            ]
            program = [sys.executable, "-m", "trainer"]
            plan = json.loads(subprocess.check_output([*program, "plan", "--json", *flags]))
            measured = peaks([*program, "train", *flags])
            print(json.dumps({"ranks": ranks, "host_gib": measured, "planned": plan["memory"]["host_gib"]}), flush=True)


if __name__ == "__main__":
    main()
