"""Whether memory and open files stay flat over a long batch of miniature runs, and the pause between two runs.

python -m benchmarks.long_batch --runs 200
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from trainer.base.storage import open_store
from trainer.commands.demo.pictures import draw_subject
from trainer.families import miniature
from trainer.state.pulse import read_pulse

WARM_UP = 0.25
"""The share of runs in which allocators and caches may still fill."""


def write_runs(folder: Path, count: int) -> Path:
    shared = {
        "pretrained_model_name_or_path": str(miniature.build("flux", folder / "base")),
        "instance_data_dir": str(draw_subject(folder / "photos", side=48)),
        "output_dir": str(folder / "out" / "{seed}"),
        "work_dir": str(folder / "work"),
        "max_train_steps": 3,
    }
    runs = [{"seed": n, "rank": 2 + n % 2, "instance_prompt": f"a photo of toy {n}"} for n in range(count)]
    (folder / "runs.yaml").write_text(json.dumps(shared | {"runs": runs}))
    return folder / "runs.yaml"


def watch(file: Path) -> dict[str, list[tuple[float, int]]]:
    """The MiB and the open files of the launcher and of its worker, each time that a run has finished."""
    samples: dict[str, list[tuple[float, int]]] = {"launcher": [], "worker": []}
    command = [sys.executable, "-m", "trainer", "batch", str(file), "--cpu"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        for line in launcher.stderr:
            if re.search("warning|error", line):
                print(line, end="", file=sys.stderr)
            if " is finished, in " in line:
                try:
                    for name, process in zip(samples, (launcher, *launcher.children()), strict=True):
                        samples[name].append((process.memory_info().rss / 2**20, process.num_fds()))
                except (psutil.Error, ValueError):  # after the last run
                    continue
    if launcher.returncode:
        raise SystemExit(launcher.returncode)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_batch", description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    count = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        samples = watch(write_runs(Path(folder), count))
        shifts = [read_pulse(open_store(output)).shifts[0] for output in Path(folder, "out").iterdir()]
    shifts.sort(key=lambda shift: shift.started_at)
    pauses = [then.started_at - first.started_at - first.seconds for first, then in pairwise(shifts)]
    results: dict[str, object] = {"runs": count, "median_pause_seconds": round(median(pauses), 2)}
    for name, series in samples.items():
        start = int(WARM_UP * count)
        ends = series[start : 2 * start], series[-start:]
        for column, unit in enumerate(("mib", "open_files")):
            results[f"{name}_{unit}"] = [round(median(row[column] for row in rows), 1) for rows in ends]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
