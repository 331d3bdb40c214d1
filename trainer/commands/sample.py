"""`dreamfleet sample`: pictures from a finished run, by the stock pipeline, and scores for any pictures."""

import json
import os
import re
from argparse import ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from .. import data
from ..base import storage
from ..base.console import progress
from ..base.errors import BadInput, Exit
from ..base.seeds import derive_seed
from ..base.storage.scratch import require_writable
from ..cluster.compatibility import require_usable_gpus
from ..config import Parser, Settings
from ..data.captions import read_captions
from ..data.folders import list_folder
from ..data.inspection import inspect_all
from ..models import Model, open_model
from ..models.layout import LORA_FILE
from ..report.usage import MODEL_CHOICES
from ..state.record import read_record

Files = dict[str, list[Path]]
"""Pictures by their prompt."""

OVERRIDES = {
    "pretrained_model_name_or_path": "The base model of a LoRA, if it has moved.",
    "instance_data_dir": "The photos to compare with, if they have moved.",
    "dino_model": "The model that compares pictures with the photos.",
    "clip_model": "The model that compares pictures with their prompts.",
    "work_dir": "Scratch space for downloads.",
}
OF_TRAINING_ONLY = ("work_dir", "mask_data_dir", "pretrained_lora_name_or_path")
"""Locations that a sample can do without, and that may be gone by now."""


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    scoring, folder = arguments.score is not None, arguments.score
    if not arguments.prompt and not folder:
        raise BadInput("Give --prompt to make pictures, or --score FOLDER to score pictures that you have.")
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not folder:  # scores are computed on the CPU
        require_usable_gpus([0])
    settings = _settings_of_run(arguments, must_be_finished=not folder)
    _, cache_dir = storage.work_folders(settings.work_dir, settings.output_dir)
    subjects = data.gather_subjects(settings, cache_dir) if scoring else ()

    files = _find_pictures(folder, arguments.prompt, cache_dir) if folder else _generate(settings, arguments, cache_dir)
    scores = _score(files, settings, subjects, cache_dir) if scoring else {}
    if arguments.json:
        print(json.dumps({"pictures": {text: list(map(str, row)) for text, row in files.items()}, "scores": scores}))
    else:
        made = [] if folder else [str(path) for row in files.values() for path in row]
        print(*made, *(f"{name:<17} {score:.3f}" for name, score in scores.items()), sep="\n")
    return Exit.FINISHED


def _parser() -> Parser:
    parser = Parser(prog="dreamfleet sample", description="Make pictures with a finished run, or score pictures.")
    add = parser.add_argument
    add("output_dir", metavar="OUTPUT_DIR", help="The run's output: a folder or an s3:// URL.")
    add("--prompt", action="append", default=[], help="What to draw. Repeat the flag for several.")
    add("--num_images", type=_positive, default=4, metavar="N", help="Pictures for each prompt. Default: 4.")
    add("--dest", type=_folder, default=Path("samples"), metavar="FOLDER", help="Where to put them. Default: samples.")
    add("--seed", type=int, metavar="N", help="The first picture's seed; the rest count on. Default: the previews'.")
    add("--width", type=_positive, metavar="PIXELS", help="Default: the run's resolution.")
    add("--height", type=_positive, metavar="PIXELS", help="Default: the run's resolution.")
    add("--num_inference_steps", type=_positive, metavar="N", help="Default: as for the run's previews.")
    add("--guidance_scale", type=float, metavar="X", help="Default: as for the run's previews.")
    add("--score", nargs="?", const="", metavar="FOLDER", help="Score the new pictures, or instead those in FOLDER.")
    add("--cpu", action="store_true", help="Make the pictures on the CPU, even where there is a GPU.")
    add("--json", action="store_true", help="Print the files and scores as JSON.")
    for name, description in OVERRIDES.items():
        add(f"--{name}", metavar="LOCATION", help=description)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _folder(text: str) -> Path:
    if "://" in text:
        raise ArgumentTypeError("must be a folder on this machine")
    return Path(text).expanduser()


def _settings_of_run(arguments: Namespace, *, must_be_finished: bool) -> Settings:
    location = arguments.output_dir
    record = read_record(storage.open_with_retries(location))
    if record is None:
        raise BadInput(f"{location} is not the output of a run. Give what was its --output_dir.")
    if must_be_finished and record.state != "finished":
        raise BadInput(
            f"The run in {location} is {record.state}, not finished. Its previews so far are in report.html."
        )
    values = {name: value for name, value in record.settings.items() if name in Settings.model_fields}
    values |= dict.fromkeys(OF_TRAINING_ONLY) | {"output_dir": location, "masked_loss": False, "push_to_hub": False}
    values |= {name: value for name in OVERRIDES if (value := getattr(arguments, name))}
    if arguments.instance_data_dir:
        values |= {"subjects": (), "instance_prompt": values["instance_prompt"] or "the subject"}
        values["with_prior_preservation"] &= bool(values["class_prompt"] and values["class_data_dir"])
    return Settings(**values)


def _generate(settings: Settings, arguments: Namespace, cache_dir: Path) -> Files:
    model, adapter = _open_export(settings, cache_dir)
    width, height = arguments.width or settings.resolution, arguments.height or settings.resolution
    if width % model.multiple or height % model.multiple or max(width, height) > (model.largest_side or float("inf")):
        limit = f", up to {model.largest_side}" if model.largest_side else ""
        raise BadInput(f"This model needs a --width and --height that are multiples of {model.multiple}{limit}.")
    numbers = _free_numbers(arguments.dest)

    from ..train.stock import StockSampler

    sampler = StockSampler(model, adapter, settings.max_sequence_length)
    steps = arguments.num_inference_steps or settings.num_inference_steps
    guidance = settings.validation_guidance_scale if arguments.guidance_scale is None else arguments.guidance_scale
    seeds = [
        derive_seed(settings.seed, "preview", index) if arguments.seed is None else (arguments.seed + index) % 2**63
        for index in range(arguments.num_images)
    ]
    files: Files = {prompt: [] for prompt in arguments.prompt}
    with progress("Sampling", len(files) * len(seeds), unit="picture") as meter:
        for prompt, row in files.items():
            slug = "-".join(re.findall("[a-z0-9]+", prompt.lower()))[:60].rstrip("-") or "picture"
            for seed in seeds:
                row.append(arguments.dest / f"{next(numbers):04}-{slug}.png")
                sampler.draw(prompt, seed, (width, height), steps, guidance).save(row[-1])
                row[-1].with_suffix(".txt").write_text(f"{prompt}\n", "utf-8", "replace")  # for a later --score
                meter.advance()
    return files


def _open_export(settings: Settings, cache_dir: Path) -> tuple[Model, Path | None]:
    """A full fine-tune, or else the base model and the LoRA's file."""
    output = settings.output_dir
    if settings.method == "full":
        whole = settings.replace(pretrained_model_name_or_path=output, **dict.fromkeys(MODEL_CHOICES))
        return open_model(whole, cache_dir), None
    file = storage.local_copy(output, cache_dir, lambda key: key == LORA_FILE) / LORA_FILE
    if not file.is_file():
        raise BadInput(f"{output} has lost its {LORA_FILE}. `dreamfleet export` makes one from a checkpoint.")
    try:
        return open_model(settings, cache_dir), file
    except BadInput as error:
        raise BadInput(
            f"The LoRA's base model cannot be opened: {error}\n"
            "Run this where the training was started, or give --pretrained_model_name_or_path."
        ) from None


def _free_numbers(folder: Path) -> Iterator[int]:
    """Counts on from the pictures that are there, so that none is overwritten."""
    require_writable(folder, "--dest")
    taken = (int(match[0]) for path in folder.iterdir() if (match := re.match(r"\d+(?=-)", path.name)))
    return count(max(taken, default=0) + 1)


def _find_pictures(location: str, prompts: list[str], cache_dir: Path) -> Files:
    """Each picture's prompt is its caption, or else the one given."""
    if len(prompts) > 1:
        raise BadInput("--score FOLDER takes at most one --prompt. For several, give each picture a .txt caption.")
    root = storage.local_copy(location, cache_dir)
    if not root.is_dir() or not (listing := list_folder(root, list(root.rglob("thumbnails")))).pictures:
        raise BadInput(f"There are no pictures in {location}. Give --score a folder of them.")
    captions, problems = read_captions(listing, None)
    if problems := [*problems, *inspect_all(listing.pictures, root, cache_dir)[1]]:
        raise BadInput("\n".join(problems))
    files: Files = defaultdict(list)
    for path in listing.pictures:
        files[captions.get(path) or "".join(prompts)].append(path)
    return files


def _score(files: Files, settings: Settings, subjects: tuple[data.Subject, ...], cache_dir: Path) -> dict[str, float]:
    from ..report.scoring.scorer import Scorer

    scorer = Scorer.load(settings, subjects, cache_dir)
    if not (scores := scorer.score(files)):
        raise BadInput("There is no model to score these pictures with. Give --dino_model a folder or a Hub name.")
    return scores
