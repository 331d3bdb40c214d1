"""Does DreamBooth, as we run it, do what the paper says? Asked of a miniature Flux that is first taught a drawn world.

    python -m benchmarks.quality_miniature RESULTS [--script PATH/train_dreambooth_flux.py]

With --script, diffusers' script (which needs torchvision) gets the same base, photos, class images and settings.
Run it again to continue.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

import diffusers
import torch
from PIL import Image

from trainer.base.console import setup_logging
from trainer.commands.quality import table
from trainer.commands.quality.dataset import Case, read_cases
from trainer.report.sheet import contact_sheet

from . import quality_world as world

PRETRAINING_STEPS, SAMPLING_STEPS, PICTURES = 1200, 12, 128
SETTINGS = {
    "resolution": world.SIDE,
    "max_sequence_length": world.TOKENS,
    "train_batch_size": 1,  # with prior preservation, the script crashes on more
    "gradient_accumulation_steps": 4,
    "max_train_steps": 400,
    "learning_rate": 4e-4,
    "lr_warmup_steps": 0,
    "adam_weight_decay": 1e-4,
    "num_class_images": 100,
    "mixed_precision": "no",
}
WITHOUT_PRIOR, WITH_PRIOR, SCRIPT = "dreamfleet without prior", "dreamfleet", "script"
COLUMNS = {"subject": 2, "place": 2, "subject_in_place": 2, "class_toys": 1, "class_is_subject": 2}  # and their digits


def judge(pipeline: diffusers.FluxPipeline, case: Case) -> tuple[dict[str, float], list[Image.Image]]:
    """Shares of the pictures, but for `class_toys`: how many different toys the class prompt yields."""

    def draw(prompts: list[str]) -> list[Image.Image]:
        return pipeline(
            prompts,
            height=world.SIDE,
            width=world.SIDE,
            num_inference_steps=SAMPLING_STEPS,
            max_sequence_length=world.TOKENS,
            generator=torch.Generator().manual_seed(0),
        ).images

    pipeline.set_progress_bar_config(disable=True)
    prompts = case.prompts * (PICTURES // len(case.prompts))
    of_subject, of_class = draw(prompts), draw([f"a {case.noun}"] * PICTURES)
    scenes, toys = world.recognise(of_subject), [scene and scene[:2] for scene in world.recognise(of_class)]
    subject = [bool(scene and scene[:2] == world.SUBJECT) for scene in scenes]
    place = [bool(scene and prompt.endswith(scene.place)) for scene, prompt in zip(scenes, prompts, strict=True)]
    scores = {
        "subject": fmean(subject),
        "place": fmean(place),
        "subject_in_place": fmean(map(min, subject, place)),
        "class_toys": len(set(filter(None, toys))),
        "class_is_subject": fmean(toy == world.SUBJECT for toy in toys),
    }
    return scores, of_subject[:4] + of_class[:4]


def train(variant: str, seed: int, case: Case, results: Path, script: Path | None) -> Path:
    output = results / f"{variant.replace(' ', '-')}-{seed}"
    settings = SETTINGS | {"pretrained_model_name_or_path": results / "base", "output_dir": output, "seed": seed}
    settings |= case.settings(results / "class-images")
    flags = [f"--{key}={value}" for key, value in settings.items() if variant != WITHOUT_PRIOR or "class" not in key]
    flags += ["--with_prior_preservation"] * (variant != WITHOUT_PRIOR)
    if script and variant == SCRIPT:
        if not (output / "model_index.json").exists():
            subprocess.run([sys.executable, script, *flags], stdout=sys.stderr, check=True)
    else:
        flags += [f"--num_inference_steps={SAMPLING_STEPS}", "--sample_batch_size=50"]
        if code := subprocess.run([sys.executable, "-m", "trainer", "train", *flags], stdout=sys.stderr).returncode:
            raise SystemExit(code)
    return output


def summary(runs: list[dict[str, float]]) -> list[str]:
    """The mean over seeds, and their standard deviation."""
    cells = []
    for column, digits in COLUMNS.items():
        values = [run[column] for run in runs]
        cells.append(f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(runs) > 1 else ""))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--script", type=Path)
    parser.add_argument("--seeds", type=int, default=5, help="how often to train each variant (default: 5)")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    if arguments.script and not arguments.script.is_file():
        parser.error(f"there is no {arguments.script}")
    setup_logging()
    results, base = arguments.results, arguments.results / "base"
    [case] = read_cases(world.write_dataset(results / "dataset"))
    if not (base / "model_index.json").exists():
        world.pretrain(base, PRETRAINING_STEPS)

    models = {"base model": [base]}
    for variant in (WITHOUT_PRIOR, WITH_PRIOR, SCRIPT) if arguments.script else (WITHOUT_PRIOR, WITH_PRIOR):
        models[variant] = [train(variant, seed, case, results, arguments.script) for seed in range(arguments.seeds)]

    scores, sheet = {}, {"photos": [Image.open(path) for path in sorted(case.photos.iterdir())]}
    for name, folders in models.items():
        judged = [judge(diffusers.FluxPipeline.from_pretrained(folder), case) for folder in folders]
        scores[name] = [run for run, _ in judged]
        sheet[f"{name}: four new places, then four of the class"] = judged[0][1]
    contact_sheet(sheet).save(results / "contact-sheet.png")
    (results / "scores.json").write_text(json.dumps(scores, indent=2))
    print(table({name: summary(runs) for name, runs in scores.items()}, [name.replace("_", " ") for name in COLUMNS]))


if __name__ == "__main__":
    main()
