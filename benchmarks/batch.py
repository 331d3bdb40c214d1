"""`flux-batch`: eight LoRAs by one `dreamfleet batch`, beside `dreamfleet train` for each in a new pod.

python -m benchmarks.batch MODEL PHOTOS RESULTS.json [--only batch|train] [FLAGS FOR EVERY RUN]
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

from PIL import Image

from trainer.report.journal import read_rows
from trainer.state.output import METRICS

from .measure import measured_before
from .outside import record, timed_lines

NAME = "flux-batch"
PARTS = ("batch", "train")
SUBJECTS = ("dog", "cat", "teapot", "backpack", "toy", "vase", "clock", "sneaker")
RANKS = (16, 32)
TRAINS = 2
"""So many of the runs, one of each rank, are timed under `train`."""
STEP = re.compile(r"Training: (\d+)/(\d+)")

Result = dict[str, Any]


def flux_batch(model: Path, photos: Path, results: Path, only: str | None, flags: Sequence[str]) -> None:
    """Records each figure as soon as it is known, and keeps the commands' logs beside `results`."""
    result = (measured_before(results, NAME) if only else {}) | {"flags": list(flags)}
    for part in [only] if only else PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            runs = _runs(model, photos, Path(scratch))
            timer = _time_batch if part == "batch" else _time_trains
            for figures in timer(runs, flags, Path(scratch), results.with_name(f"{NAME}.{part}.log")):
                result |= figures
                record(results, NAME, result)


def _runs(model: Path, photos: Path, scratch: Path) -> list[dict[str, Any]]:
    return [
        {
            "pretrained_model_name_or_path": str(model.resolve()),
            "instance_data_dir": str(_trimmed(photos, number, scratch / f"photos-{number}")),
            "instance_prompt": f"a photo of sks {subject}",
            "output_dir": str(scratch / f"out-{number}"),
            "learning_rate": (1 + number) * 5e-5,
            "rank": RANKS[number % len(RANKS)],
            "max_train_steps": 100,
        }
        for number, subject in enumerate(SUBJECTS)
    ]


def _trimmed(photos: Path, margin: int, folder: Path) -> Path:
    """With other pixels for each run, so that none finds another's latents in the cache."""
    folder.mkdir()
    for file in photos.iterdir():
        if file.suffix.lower() in Image.registered_extensions():
            with Image.open(file) as photo:
                box = margin, margin, photo.width, photo.height
                photo.convert("RGB").crop(box).save(folder / f"{file.stem}.jpg", quality=95)
    return folder


def _time_batch(runs: list[dict[str, Any]], flags: Sequence[str], scratch: Path, log: Path) -> Iterator[Result]:
    file = scratch / "runs.yaml"
    file.write_text(json.dumps({"runs": runs}))
    firsts: list[float] = []
    lasts: list[float] = []
    for seconds, line in timed_lines(["batch", str(file), "--nproc_per_node=1", *flags], scratch / "pod", log):
        if (step := STEP.search(line)) and step[1] == "1":
            firsts.append(seconds)
        elif step and step[1] == step[2]:
            lasts.append(seconds)
        elif " is finished, in " in line or not line:
            yield {"seconds": None if line else seconds} | _gaps(firsts, lasts, runs)


def _gaps(firsts: list[float], lasts: list[float], runs: list[dict[str, Any]]) -> Result:
    """From the end of a last step to the end of the next first, less a usual step: so compiling and capture count."""
    rows = [row for run in runs for row in read_rows(Path(run["output_dir"], METRICS))]
    step = median(row["seconds"] for row in rows)
    gaps = [first - last - step for (_, last), (first, _) in pairwise(zip(firsts, lasts, strict=False))]
    return {
        "runs": len(lasts),
        "seconds_per_step": step,
        "seconds_to_first_step": firsts[0],
        "gap_seconds": gaps,
        "median_gap_seconds": median(gaps) if gaps else None,
    }


def _time_trains(runs: list[dict[str, Any]], flags: Sequence[str], scratch: Path, log: Path) -> Iterator[Result]:
    times = []
    for number, run in enumerate(runs[:TRAINS]):
        config = scratch / f"run-{number}.yaml"
        config.write_text(json.dumps(run))
        arguments = ["train", "--config", str(config), "--nproc_per_node=1", *flags]
        *_, (seconds, _) = timed_lines(arguments, scratch / f"pod-{number}", log)
        times.append(seconds)
        yield {
            "train_seconds": times,
            "baseline_seconds": mean(times) * len(runs),
            "baseline": f"{len(runs)} times the mean of {len(times)} `train` commands, each with empty scratch",
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.batch", description=__doc__.splitlines()[0], allow_abbrev=False
    )
    parser.add_argument("model", type=Path, help="as `python -m benchmarks.architectures flux FOLDER` writes it")
    parser.add_argument("photos", type=Path)
    parser.add_argument("results", type=Path, help="its other entries are kept")
    parser.add_argument("--only", choices=PARTS)
    options, flags = parser.parse_known_args()
    flux_batch(options.model, options.photos, options.results, options.only, flags)


if __name__ == "__main__":
    main()
