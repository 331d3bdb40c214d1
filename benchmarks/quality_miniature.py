"""Does DreamBooth, as we run it, do what the paper says? Asked of a miniature Flux that is first taught a drawn world.

    python -m benchmarks.quality_miniature RESULTS [--script PATH/train_dreambooth_flux.py]

With --script, diffusers' script (which needs torchvision) gets the same base, photos, class images and settings.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import diffusers
import torch
from PIL import Image

from trainer.reporting import contact_sheet
from trainer.reporting.console import setup_logging

from . import quality_world as world
from .quality import Case, dreamfleet, read_cases, table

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
COLUMNS = ("subject", "place", "subject_in_place", "class_toys", "class_is_subject")


def judge(pipeline: diffusers.FluxPipeline, case: Case) -> tuple[dict[str, float], list[Image.Image]]:
    """Shares of the pictures, but for `class_toys`: how many different toys the class prompt yields."""

    def paint(prompts: list[str]) -> list[Image.Image]:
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
    of_subject, of_class = paint(prompts), paint([f"a {case.noun}"] * PICTURES)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--script", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    setup_logging()
    results, base = arguments.results, arguments.results / "base"
    [case] = read_cases(world.write_dataset(results / "dataset"))
    if not (base / "model_index.json").exists():
        world.pretrain(base, PRETRAINING_STEPS)

    models = {"base model": base}

    def flags(name: str, *, prior: bool) -> list[str]:
        models[name] = results / f"{name.replace(', ', '-').replace(' ', '-')}-{arguments.seed}"
        settings = SETTINGS | {
            "pretrained_model_name_or_path": base,
            "output_dir": models[name],
            "seed": arguments.seed,
        }
        class_images = results / "class-images" if prior else None
        return [*case.flags(class_images), *(f"--{key}={value}" for key, value in settings.items())]

    sampling = f"--num_inference_steps={SAMPLING_STEPS}", "--sample_batch_size=50"
    dreamfleet("train", *flags("dreamfleet, no prior", prior=False))
    dreamfleet("train", *flags("dreamfleet", prior=True), *sampling)
    if arguments.script:
        subprocess.run([sys.executable, arguments.script, *flags("script", prior=True)], stdout=sys.stderr, check=True)

    judged = {name: judge(diffusers.FluxPipeline.from_pretrained(folder), case) for name, folder in models.items()}
    photos = {"photos": [Image.open(path) for path in sorted(case.photos.iterdir())]}
    rows = {f"{name}: four new places, then four of the class": pictures for name, (_, pictures) in judged.items()}
    contact_sheet(photos | rows).save(results / f"contact-sheet-{arguments.seed}.png")
    print(table({name: scores for name, (scores, _) in judged.items()}, COLUMNS))


if __name__ == "__main__":
    main()
