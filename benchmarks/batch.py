"""`flux-batch`: eight LoRAs by one `dreamfleet batch`, beside `dreamfleet train` for each in a new pod.

python -m benchmarks.batch MODEL PHOTOS RESULTS.json [--only batch|train] [FLAGS FOR EVERY RUN]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

from PIL import Image

from trainer.cluster.gpus import visible_gpus
from trainer.report.journal import read_rows
from trainer.state.output import METRICS

NAME = "flux-batch"
PARTS = ("batch", "train")
SUBJECTS = ("dog", "cat", "teapot", "backpack", "toy", "vase", "clock", "sneaker")
RANKS = (16, 32)
TRAINS = 2
"""So many of the runs, one of each rank, are timed under `train`."""
CACHES = ("TMPDIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
STEP = re.compile(r"Training: (\d+)/(\d+)")

Result = dict[str, Any]


def flux_batch(
    model: Path,
    photos: Path,
    results: Path,
    *,
    parts: Sequence[str] = PARTS,
    flags: Sequence[str] = (),
    one_prompt: bool = False,
) -> Result:
    """Adds each figure to `results` as soon as it is known, and keeps the commands' logs beside that file."""
    stored = json.loads(results.read_text()) if results.exists() else {}
    method = {
        "flags": list(flags),
        "prompts": 1 if one_prompt else len(SUBJECTS),
        "card": next((gpu.name for gpu in visible_gpus()), "CPU"),
        "versions": {name: version(name) for name in ("torch", "deepspeed", "diffusers", "transformers", "accelerate")},
    }
    earlier = stored.get(NAME, {})
    result = earlier if method.items() <= earlier.items() else method  # the parts may be timed one at a time
    for part in parts:
        with tempfile.TemporaryDirectory() as scratch:
            runs = _runs(model, photos, Path(scratch), one_prompt)
            timer = _time_batch if part == "batch" else _time_trains
            for figures in timer(runs, flags, Path(scratch), results.with_name(f"{NAME}.{part}.log")):
                result |= figures
                seconds, baseline = result.get("seconds"), result.get("baseline_seconds")
                result["speedup"] = round(baseline / seconds, 2) if seconds and baseline else None
                results.write_text(json.dumps(stored | {NAME: result}, indent=2) + "\n")
    return result


def _runs(model: Path, photos: Path, scratch: Path, one_prompt: bool) -> list[dict[str, Any]]:
    return [
        {
            "pretrained_model_name_or_path": str(model.resolve()),
            "instance_data_dir": str(_trimmed(photos, number, scratch / f"photos-{number}")),
            "instance_prompt": f"a photo of sks {SUBJECTS[0] if one_prompt else subject}",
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
    began = time.monotonic()
    with closing(_in_new_pod(["batch", str(file), "--nproc_per_node=1", *flags], scratch, log)) as lines:
        for seconds, line in lines:
            if (step := STEP.search(line)) and step[1] == "1":
                firsts.append(seconds)
            elif step and step[1] == step[2]:
                lasts.append(seconds)
            elif " is finished, in " in line:
                yield {"seconds": None} | _gaps(firsts, lasts, runs)
    yield {"seconds": round(time.monotonic() - began, 1)} | _gaps(firsts, lasts, runs)


def _gaps(firsts: list[float], lasts: list[float], runs: list[dict[str, Any]]) -> Result:
    """From the end of a last step to the end of the next first, less a usual step: so compiling and capture count."""
    rows = [row for run in runs for row in read_rows(Path(run["output_dir"], METRICS))]
    step = median(row["seconds"] for row in rows)
    gaps = [round(first - last - step, 2) for (_, last), (first, _) in pairwise(zip(firsts, lasts, strict=False))]
    return {
        "runs": len(lasts),
        "seconds_per_step": round(step, 4),
        "seconds_to_first_step": round(firsts[0], 1),
        "gap_seconds": gaps,
        "median_gap_seconds": median(gaps) if gaps else None,
    }


def _time_trains(runs: list[dict[str, Any]], flags: Sequence[str], scratch: Path, log: Path) -> Iterator[Result]:
    times = []
    for number, run in enumerate(runs[:TRAINS]):
        config = scratch / f"run-{number}.yaml"
        config.write_text(json.dumps(run))
        began = time.monotonic()
        list(_in_new_pod(["train", "--config", str(config), "--nproc_per_node=1", *flags], scratch, log))
        times.append(round(time.monotonic() - began, 1))
        yield {
            "train_seconds": times,
            "baseline_seconds": round(mean(times) * len(runs), 1),
            "baseline": f"{len(runs)} times the mean of {len(times)} `train` commands, each with empty scratch",
        }


def _in_new_pod(arguments: list[str], scratch: Path, log: Path) -> Iterator[tuple[float, str]]:
    """A command's lines, each with the seconds since its start. Every cache is empty, but for the kernel's of files."""
    pod = Path(tempfile.mkdtemp(dir=scratch))
    for name in CACHES:
        (pod / name).mkdir()
    variables = {name: str(pod / name) for name in CACHES} | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    command = [sys.executable, "-m", "trainer", *arguments, f"--work_dir={pod}"]
    began = time.monotonic()
    with (
        log.open("a", buffering=1) as kept,
        subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            for line in process.stderr:
                seconds = time.monotonic() - began
                kept.write(f"{seconds:8.2f} {line}")
                yield seconds, line
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise SystemExit(f"dreamfleet {arguments[0]} exited {process.returncode}: see {log}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.batch", description=__doc__.splitlines()[0], allow_abbrev=False
    )
    parser.add_argument("model", type=Path, help="as `python -m benchmarks.architectures flux FOLDER` writes it")
    parser.add_argument("photos", type=Path)
    parser.add_argument("results", type=Path, help="its other entries are kept")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--one_prompt", action="store_true", help="so that only the first run needs the text encoders")
    options, flags = parser.parse_known_args()
    parts = [options.only] if options.only else PARTS
    paths = options.model, options.photos, options.results
    print(json.dumps(flux_batch(*paths, parts=parts, flags=flags, one_prompt=options.one_prompt)))


if __name__ == "__main__":
    main()
