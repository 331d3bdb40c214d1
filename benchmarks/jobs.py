"""Whole jobs at full size, through the real commands, with the model in the page cache and the scorers off.

python -m benchmarks.jobs MODEL PHOTOS RESULTS.json [NAME ...] [--flags "FLAGS FOR EVERY JOB"]
"""

import argparse
import json
import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

from PIL import Image, ImageOps

from trainer.base.stopwatch import PARTS
from trainer.report.journal import read_rows
from trainer.state.output import METRICS
from trainer.state.record import RECORD

from .cases import PROMPT
from .measure import gpu_memory, measure, rank_zero_of
from .outside import CACHES, record, timed_lines

EXAMPLE = Path(__file__).parents[1] / "examples/flux-lora.yaml"
SHAPES = ((4, 4), (4, 3), (3, 4), (6, 4), (4, 6), (16, 9), (4, 3), (3, 4))
"""Eight photos in six buckets."""
LONG_SIDE = 2048
PICTURES = 4
UNITS = {"h": 3600, "min": 60, "s": 1}


@dataclass(frozen=True)
class Timed:
    lines: list[tuple[float, str]]
    steps: list[float]
    peak_gpu_gib: float = 0

    def at(self, words: str) -> float:
        return next(seconds for seconds, line in self.lines if words in line)

    @property
    def step(self) -> float:
        return median(self.steps)

    @property
    def warm_up(self) -> float:
        """What compiling kernels and recording graphs add to the steps."""
        return sum(step - self.step for step in self.steps if step > 1.5 * self.step)

    def each(self, label: str) -> float:
        """The seconds for one picture, after the first."""
        return (self.at(f"{label}: {PICTURES}/{PICTURES}") - self.at(f"{label}: 1/{PICTURES}")) / (PICTURES - 1)

    def summary(self) -> dict[str, Any]:
        told = next(line for _, line in self.lines if "] Took " in line)
        said = re.findall(rf"({'|'.join(PARTS)}) ([^,)]+)", told)
        parts = {part: sum(int(n) * UNITS[unit] for n, unit in re.findall(r"(\d+) (\w+)", time)) for part, time in said}
        return {
            "seconds": self.lines[-1][0],
            "seconds_per_step": self.step,
            "parts": parts,
            "peak_gpu_gib": self.peak_gpu_gib,
        }


@dataclass
class Jobs:
    model: Path
    photos: Path
    results: Path
    flags: list[str]
    scratch: Path
    profile: bool

    def job(self, name: str) -> None:
        """The second job in a pod finds the kernels that the first one compiled, and nothing else."""
        job = self._train(name, "--config", str(EXAMPLE), "--max_train_steps=200")
        record(self.results, name, job.summary() | {"warm_up_seconds": job.warm_up})
        start = [0, *(seconds for seconds, _ in job.lines if seconds <= job.at("Loaded the base model"))]
        silence = max(later - earlier for earlier, later in pairwise(start))
        record(self.results, "flux-job-start", {"seconds": start[-1], "longest_silence_seconds": silence})

    def buckets(self, name: str) -> None:
        """Each in a new pod. A bucket has at most 1% fewer tokens than the square."""
        square, six = (
            self._train(name, "--max_train_steps=24", *flags, cold=True)
            for flags in ([], ["--use_aspect_ratio_buckets"])
        )
        figures = {"seconds_per_step": six.step, "baseline_seconds_per_step": square.step}
        record(
            self.results, name, figures | {"warm_up_seconds": six.warm_up, "baseline_warm_up_seconds": square.warm_up}
        )

    def mixed(self, name: str) -> None:
        """After three rounds of the three sizes, which record their graphs."""
        job = self._train(name, "--resolution=512,768,1024", "--max_train_steps=60")
        record(self.results, name, {"seconds_per_step": mean(job.steps[9:])})

    def picture(self, name: str) -> None:
        flags = ["--fp8_matmul", "--compile=on"] if name.endswith("fp8") else []
        job = self._train(name, "--max_train_steps=8", f"--export_prompt={PROMPT}", *flags)
        figures = {"seconds": job.each("Pictures"), "baseline_seconds": self._stock_picture}
        record(self.results, name, figures | {"warm_up_seconds": job.warm_up, "parts": job.summary()["parts"]})
        if self.profile:
            profile_pictures(self.scratch, self.results.with_name(f"{name}.profile.log"))

    @cached_property
    def _stock_picture(self) -> float | None:
        log = self.results.with_name("flux-picture.baseline.log")
        stock = measure("baselines.picture", self.model, self.scratch / "output", log=log, limit=300, environment={})
        return stock.get("seconds")

    def sample(self, name: str) -> None:
        """With the weights of the job before."""
        arguments = ["sample", str(self.scratch / "output"), f"--prompt={PROMPT}", f"--dest={self.scratch / name}"]
        drawn = Timed(list(timed_lines(arguments, self.scratch / "pod", self.results.with_name(f"{name}.log"))), [])
        record(self.results, name, {"seconds": drawn.lines[-1][0], "seconds_per_picture": drawn.each("Sampling")})

    def _train(self, name: str, *flags: str, cold: bool = False) -> Timed:
        pod, output = self.scratch / "pod", self.scratch / "output"
        for folder in (output, pod if cold or name.endswith("cold") else pod / "work"):
            shutil.rmtree(folder, ignore_errors=True)
        arguments = ["train", "--rank=16", "--dino_model=none", "--clip_model=none", f"--instance_prompt={PROMPT}"]
        arguments += [f"--pretrained_model_name_or_path={self.model}", f"--instance_data_dir={self.photos}"]
        arguments += [f"--output_dir={output}", *flags, *self.flags]
        with gpu_memory() as peak:
            lines = list(timed_lines(arguments, pod, self.results.with_name(f"{name}.log")))
        return Timed(lines, [row["seconds"] for row in read_rows(output / METRICS)], peak())


def profile_pictures(scratch: Path, log: Path) -> None:
    """With the settings and the compiled kernels of the job that ran in `scratch`."""
    settings = json.loads((scratch / "output" / RECORD).read_text())["settings"]
    settings["output_dir"] = str(scratch / "profiled")
    variables = rank_zero_of(1) | {cache: str(scratch / "pod" / cache) for cache in CACHES}
    if error := measure("ours.profile_pictures", settings, log=log, limit=300, environment=variables).get("error"):
        raise SystemExit(f"The profile failed with {error}: see {log}")


def mixed_shapes(photos: Path, folder: Path) -> Path:
    folder.mkdir()
    for number, (shape, file) in enumerate(zip(SHAPES, cycle(sorted(photos.iterdir())))):
        width, height = (side * LONG_SIDE // max(shape) for side in shape)
        ImageOps.fit(Image.open(file), (width, height), bleed=number / 100).save(folder / f"{number}.jpg", quality=95)
    return folder


NAMES = {
    "flux-job-cold": Jobs.job,
    "flux-job": Jobs.job,
    "flux-buckets": Jobs.buckets,
    "flux-mixed": Jobs.mixed,
    "flux-picture-fp8": Jobs.picture,
    "flux-picture": Jobs.picture,
    "flux-sample": Jobs.sample,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="as `python -m benchmarks.architectures flux FOLDER` writes it")
    parser.add_argument("photos", type=Path)
    parser.add_argument("results", type=Path, help="its other entries are kept, and the logs go beside it")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--flags", type=shlex.split, default=[])
    parser.add_argument("--profile", action="store_true", help="log the kernels of a picture")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos = mixed_shapes(options.photos, Path(scratch, "photos"))
        jobs = Jobs(options.model, photos, options.results, options.flags, Path(scratch), options.profile)
        for name in options.names or NAMES:
            NAMES[name](jobs, name)


if __name__ == "__main__":
    main()
