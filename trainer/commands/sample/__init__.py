"""`dreamfleet sample`: pictures from trained weights, by the stock pipeline, and scores for any pictures."""

import json
import math
import os
import tempfile
from argparse import ArgumentTypeError, Namespace
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

from PIL.Image import Image

from ... import data
from ...base.console import progress, reassuring
from ...base.errors import BadInput, Exit
from ...base.seeds import derive_seed
from ...base.storage.folder import disk_errors
from ...base.storage.scratch import cache_folder
from ...base.threads import one_behind
from ...cluster.compatibility import require_usable_gpus
from ...config import Parser
from ...models.checks import require_references_fit
from .destination import Destination
from .prompts import read_prompts, with_trigger
from .scoring import Files, find_pictures, score
from .weights import LooseWeights, TrainedWeights, find_weights

OVERRIDES = {
    "pretrained_model_name_or_path": "The base model of a LoRA. A run and its checkpoints know theirs, until it moves.",
    "base_pipeline": "For a single file: the model that supplies its configs and tokenizers.",
    "pretrained_vae_model_name_or_path": "A VAE in place of the base model's own.",
    "instance_data_dir": "The photos to compare with. A run and its checkpoints know theirs, until they move.",
    "dino_model": "The model that compares pictures with the photos.",
    "clip_model": "The model that compares pictures with their prompts.",
    "work_dir": "Scratch space, for downloads and for a checkpoint's export.",
}


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    scoring, folder = arguments.score is not None, arguments.score
    prompts = [*arguments.prompt, *(prompt for file in arguments.prompts_file for prompt in read_prompts(file))]
    if not prompts and not folder:
        raise BadInput(
            "Give --prompt or --prompts_file to make pictures, or --score FOLDER to score some that you have."
        )
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not folder:  # scores are computed on the CPU
        require_usable_gpus([0])
    cache_dir = cache_folder(arguments.work_dir)
    names = (*OVERRIDES, "revision", "variant", "prediction_type", "fall_back_to_pipeline", "gpu_memory")
    overrides = {name: value for name in names if (value := getattr(arguments, name))}
    weights = find_weights(arguments.weights, overrides, cache_dir)
    prompts = with_trigger(prompts, weights.settings)
    if scoring and isinstance(weights, LooseWeights) and not arguments.instance_data_dir:
        raise BadInput(f"{arguments.weights} does not say what it was trained on. --score needs --instance_data_dir.")

    with tempfile.TemporaryDirectory(dir=cache_dir, prefix="sample-") as scratch:
        copies = Path(scratch) if weights.settings.forget_photos else cache_dir
        subjects = data.gather_photos(weights.settings.replace(forget_photos=False), copies) if scoring else ()
        if folder:
            files = find_pictures(folder, prompts, cache_dir)
            shown = {prompt: list(map(str, row)) for prompt, row in files.items()}
        else:
            files, shown = _generate(weights, prompts, arguments, cache_dir, Path(scratch))
        scores = score(files, weights.settings, subjects, cache_dir) if scoring else {}
    if arguments.json:
        print(json.dumps({"pictures": shown, "scores": scores}))
    else:
        made = [] if folder else [location for row in shown.values() for location in row]
        print(*made, *(f"{name:<17} {value:.3f}" for name, value in scores.items()), sep="\n")
    return Exit.FINISHED


def _parser() -> Parser:
    parser = Parser(prog="dreamfleet sample", description="Make pictures with trained weights, or score pictures.")
    add = parser.add_argument
    add("weights", metavar="WEIGHTS", help="A run's output, a checkpoint, an export, a LoRA or a model: here or s3://.")
    add("--prompt", action="append", default=[], help="What to draw. Repeat the flag for several.")
    add("--prompts_file", action="append", default=[], type=_path, metavar="FILE", help="Text with a prompt a line.")
    add("--reference", action="append", default=[], metavar="FILE", help="A picture to edit. FLUX.2 takes several.")
    add("--negative_prompt", metavar="TEXT", help="What to steer away from, in all pictures.")
    add("--lora_scale", type=_finite, metavar="X", help="The LoRA's strength: 0 is the base model. Default: 1.")
    add("--num_images", type=_positive, default=4, metavar="N", help="Pictures for each prompt. Default: 4.")
    add("--dest", default="samples", metavar="LOCATION", help="A folder or s3:// URL for them. Default: samples.")
    add("--seed", type=int, metavar="N", help="The first picture's seed; the rest count on. Default: the previews'.")
    add("--width", type=_positive, metavar="PIXELS", help="Default: the run's resolution.")
    add("--height", type=_positive, metavar="PIXELS", help="Default: the run's resolution.")
    add("--num_inference_steps", type=_positive, metavar="N", help="Default: as for the run's previews.")
    add("--guidance_scale", type=_finite, metavar="X", help="Default: as for the run's previews.")
    add("--true_cfg_scale", type=_finite, metavar="X", help="For FLUX.1: above 1, it heeds --negative_prompt.")
    add("--score", nargs="?", const="", metavar="FOLDER", help="Score the new pictures, or instead those in FOLDER.")
    add("--cpu", action="store_true", help="Make the pictures on the CPU, even where there is a GPU.")
    add("--gpu_memory", type=_gib, metavar="GIB", help="The most to use of the GPU. Default: the run's, or all of it.")
    add("--json", action="store_true", help="Print the files and scores as JSON.")
    for name, description in OVERRIDES.items():
        add(f"--{name}", metavar="LOCATION", help=description)
    for name in ("revision", "variant"):
        add(f"--{name}", help="As for `train`.")
    add("--prediction_type", choices=("epsilon", "v_prediction"), help="As for `train`.")
    add("--fall_back_to_pipeline", action="store_true", help="As for `train`.")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _finite(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise ArgumentTypeError(f"{text!r} is not a number such as 0.8")


def _gib(text: str) -> float:
    if (value := _finite(text)) <= 0:
        raise ArgumentTypeError(f"{text!r} is not a positive number of GiB")
    return value


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _generate(
    weights: TrainedWeights, prompts: list[str], arguments: Namespace, cache_dir: Path, scratch: Path
) -> tuple[Files, dict[str, list[str]]]:
    """By prompt, the pictures' copies in `scratch`, and where they are kept."""
    if arguments.lora_scale is not None and weights.settings.method != "lora":
        raise BadInput(f"{weights.location} is no LoRA, so it has no strength to set. Leave --lora_scale out.")
    model, adapter = weights.open(cache_dir, scratch / "export")
    settings = weights.settings.with_defaults(**model.defaults(weights.settings.method))
    require_references_fit(model, len(arguments.reference), "--reference")
    if (trained := len(settings.reference_data_dir)) and not arguments.reference:
        raise BadInput(f"{weights.location} was taught an edit. Give it {trained} --reference to start from.")
    references = [data.open_reference(location, scratch) for location in arguments.reference]
    usual = data.reference_views(references, settings, model.multiple)[0].size if references else None
    width, height = usual or (settings.resolution, settings.resolution)
    width, height = arguments.width or width, arguments.height or height
    if width % model.multiple or height % model.multiple or max(width, height) > (model.largest_side or float("inf")):
        limit = f", up to {model.largest_side}" if model.largest_side else ""
        raise BadInput(f"This model needs a --width and --height that are multiples of {model.multiple}{limit}.")
    destination = Destination(arguments.dest)

    with reassuring("Loading the model"):
        from ...train.stock import StockSampler

        sampler = StockSampler(model, adapter, settings, width * height)
    if arguments.lora_scale is not None:
        sampler.scale_lora(arguments.lora_scale)
    if references:
        sampler.start_from([data.View.at(0.5, photo, (width, height)).pixels() for photo in references])
    steps = arguments.num_inference_steps or settings.num_inference_steps
    guidance = settings.validation_guidance_scale if arguments.guidance_scale is None else arguments.guidance_scale
    sampler.steer_away(arguments.negative_prompt, guidance, arguments.true_cfg_scale)
    seeds = [
        derive_seed(settings.seed, "preview", index) if arguments.seed is None else (arguments.seed + index) % 2**63
        for index in range(arguments.num_images)
    ]
    files: Files = {prompt: [] for prompt in prompts}
    kept: dict[str, list[str]] = {prompt: [] for prompt in prompts}

    def keep(prompt: str, picture: Image) -> None:
        files[prompt].append(file := scratch / f"{meter.done}.png")
        with disk_errors(file):
            picture.save(file)
        kept[prompt].append(destination.add(file.read_bytes(), prompt))
        meter.advance()

    draw = partial(sampler.draw, size=(width, height), steps=steps, guidance=guidance)
    with progress("Sampling", len(files) * len(seeds), unit="picture") as meter:
        one_behind(keep, ((prompt, draw(prompt, seed)) for prompt, seed in product(files, seeds)))
    return files, kept
