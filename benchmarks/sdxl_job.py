"""An SDXL LoRA with class images to make, as a whole job in a new pod, beside diffusers' script on the same work.

python -m benchmarks.sdxl_job MODEL PHOTOS RESULTS.json --examples DIFFUSERS/examples/dreambooth [--only ours|script]
"""

import argparse
import math
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainer.report.journal import read_rows
from trainer.state.output import METRICS

from .cases import CLASS_PROMPT, LOADERS
from .jobs import Timed, profile_pictures
from .measure import gpu_memory, measure, measured_before
from .outside import record, timed_lines

NAME = "sdxl-job"
EXAMPLE = Path(__file__).parents[1] / "examples/sdxl-lora.yaml"
SCRIPT = "train_dreambooth_lora_sdxl.py"
PREVIEWS = 8
"""In a round. We draw four of the example's prompt and four of the class prompt; the script has only one prompt."""
LIMIT = 3600


@dataclass(frozen=True)
class Work:
    """The example's steps and our defaults for SDXL, spelled out so that both halves are held to them."""

    steps: int = 500
    class_images: int = 32
    side: int = 1024
    denoising_steps: int = 25
    preview_every: int = 100

    @property
    def rounds(self) -> int:
        return math.ceil(self.steps / self.preview_every) + 1

    def check(self, who: str, steps: int, pictures: int) -> None:
        expected = self.steps, self.class_images + self.rounds * PREVIEWS
        if (steps, pictures) != expected:
            raise SystemExit(f"{who} made {(steps, pictures)} steps and pictures, not {expected}")


REHEARSAL = Work(steps=4, class_images=8, side=64, denoising_steps=2, preview_every=2)


@dataclass
class Halves:
    model: Path
    photos: Path
    logs: Path
    work: Work

    def ours(self, scratch: Path, flags: list[str]) -> dict[str, Any]:
        work, output = self.work, scratch / "output"
        arguments = ["train", f"--config={EXAMPLE}", *self._flags(scratch), "--dino_model=none", "--clip_model=none"]
        arguments += [f"--validation_steps={work.preview_every}", f"--num_inference_steps={work.denoising_steps}"]
        with gpu_memory() as peak:
            lines = list(timed_lines([*arguments, *flags], scratch / "pod", self.logs / f"{NAME}.log"))
        job = Timed(lines, [row["seconds"] for row in read_rows(output / METRICS)], peak())
        drawn = [*(scratch / "class").iterdir(), *(output / "samples").rglob("*")]
        work.check("dreamfleet", len(job.steps), sum(file.suffix == ".png" for file in drawn))
        return job.summary()

    def script(self, scratch: Path, examples: Path) -> dict[str, Any]:
        """It previews by epochs, after the first and then at intervals, and once more at its end."""
        work, example = self.work, yaml.safe_load(EXAMPLE.read_text())
        batch = example["global_batch_size"]
        epochs = math.ceil(work.steps / math.ceil(work.class_images / batch))
        flags = [f"--{name}={example[name]}" for name in ("instance_prompt", "validation_prompt", "rank")]
        flags += [f"--learning_rate={example['learning_rate']}", f"--train_batch_size={batch}", *self._flags(scratch)]
        flags += [f"--validation_epochs={math.ceil(epochs / (work.rounds - 1))}", *shlex.split(LOADERS)]
        flags += ["--mixed_precision=bf16", "--prior_generation_precision=bf16", "--allow_tf32"]
        flags += [f"--num_validation_images={PREVIEWS}"]
        arguments = examples / SCRIPT, flags, work.steps, work.side, work.denoising_steps
        log, offline = self.logs / f"{NAME}.baseline.log", {"HF_HUB_OFFLINE": "1"}
        result = measure("baselines.sdxl_job", *arguments, log=log, limit=LIMIT, environment=offline, cold=True)
        if "error" in result:
            raise SystemExit(f"{SCRIPT} failed with {result['error']}: see {log}")
        work.check(SCRIPT, result["steps"], result["pictures"])
        figures = {f"baseline_{name}": result[name] for name in ("seconds_per_step", "peak_gpu_gib")}
        return {"baseline_seconds": result["wall_seconds"], **figures}

    def _flags(self, scratch: Path) -> list[str]:
        """Those that we share with the script."""
        values = {
            "pretrained_model_name_or_path": self.model,
            "instance_data_dir": self.photos,
            "output_dir": scratch / "output",
            "class_data_dir": scratch / "class",
            "class_prompt": CLASS_PROMPT,
            "num_class_images": self.work.class_images,
            "max_train_steps": self.work.steps,
            "resolution": self.work.side,
        }
        return ["--with_prior_preservation", *(f"--{name}={value}" for name, value in values.items())]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sdxl_job", description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="as `python -m benchmarks.architectures sdxl FOLDER` writes it")
    parser.add_argument("photos", type=Path)
    parser.add_argument("results", type=Path, help="its other entries are kept, and the logs go beside it")
    parser.add_argument("--examples", type=Path, help="diffusers' examples/dreambooth")
    parser.add_argument("--only", choices=("ours", "script"), help="run this half, and keep the other's stored figures")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags for our half")
    parser.add_argument("--rehearse", action="store_true", help="a few steps and small pictures, for a toy model")
    parser.add_argument("--profile", action="store_true", help="log the kernels of one batch of our pictures")
    options = parser.parse_args()
    if options.only != "ours" and not (options.examples and (options.examples / SCRIPT).exists()):
        parser.error(f"--examples must name the folder with {SCRIPT}")

    halves = Halves(options.model, options.photos, options.results.parent, REHEARSAL if options.rehearse else Work())
    result = measured_before(options.results, NAME) if options.only else {}
    for half in [options.only] if options.only else ["ours", "script"]:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            result |= (
                halves.ours(scratch, options.flags) if half == "ours" else halves.script(scratch, options.examples)
            )
            record(options.results, NAME, result)
            if options.profile and half == "ours":
                profile_pictures(scratch, halves.logs / f"{NAME}.profile.log")


if __name__ == "__main__":
    main()
