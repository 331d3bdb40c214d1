"""Lines for the user to paste. Whatever came from them is quoted, for Python or for the shell."""

import shlex
from pathlib import Path

from ..base.storage import is_remote
from ..data import trigger_phrase
from ..job import Job
from ..models.layout import LORA_FILE

MODEL_PARTS = {"base_pipeline", "pretrained_vae_model_name_or_path"}
MODEL_CHOICES = {"revision", "variant", "prediction_type", *MODEL_PARTS}


def output_location(job: Job) -> str:
    output = job.settings.output_dir
    return output.rstrip("/") if is_remote(output) else str(Path(output).expanduser().absolute())


def run_name(job: Job) -> str:
    return output_location(job).rpartition("/")[2]


def trigger_phrases(job: Job) -> list[str]:
    return [trigger_phrase(subject, job.settings) for subject in job.subjects]


def export_command(job: Job, step: int) -> str:
    checkpoint = f"{output_location(job)}/checkpoint-{step}"
    return shlex.join(["dreamfleet", "export", checkpoint, f"./{run_name(job)}-step-{step}"])


def sample_command(job: Job) -> str:
    references = (word for name in _references(job) for word in ("--reference", name))
    return shlex.join(["dreamfleet", "sample", output_location(job), "--prompt", _prompt(job), *references])


def loading_code(job: Job, location: str) -> str:
    """Stock diffusers code that makes a picture with the export at `location`."""
    settings, model = job.settings, job.model
    commands = []
    if is_remote(location):
        commands.append(["aws", "s3", "sync", location, "result", "--exclude", "checkpoint-*"])
        location = "result"
    source, options = location, {}
    if settings.method == "lora":
        source, options = _from_anywhere(model.source), {"revision": settings.revision, "variant": model.variant}
        if "://" in source or model.folder("scheduler").is_symlink():  # put together by us
            commands.append(_fetch_command(job, "base"))
            source, options = "base", {"variant": model.variant}
    downloads = [f"# First: {' '.join(shlex.join(command).splitlines())}" for command in commands]

    dtype = "torch.float16" if model.denoiser == "unet" else "torch.bfloat16"
    keywords = "".join(f", {name}={value!r}" for name, value in options.items() if value)
    load = [f"pipe = {model.pipeline_class}.from_pretrained({source!r}{keywords}, dtype={dtype})"]
    if model.spec.is_modular:
        load = _modular_code(job, source, f"dtype={dtype}{keywords}")
    if settings.method == "lora":
        load.append(f"pipe.load_lora_weights({location!r}, weight_name={LORA_FILE!r})")
    imports = ["import torch", f"from diffusers import {model.pipeline_class}"]
    imports += ["from diffusers.utils import load_image", ""] if _references(job) else [""]
    return "\n".join([*downloads, *imports, *load, "pipe.to('cuda')", "", *_sampling_code(job)])


def _modular_code(job: Job, source: str, keywords: str) -> list[str]:
    """Its guidance is not an argument of the call."""
    model, guidance = job.model, max(job.settings.validation_guidance_scale, 1.0)
    return [
        f"blocks = {model.pipeline_class}().blocks",
        *(f"blocks.sub_blocks.pop({step!r})" for step in model.spec.skipped_steps),
        f"pipe = {model.pipeline_class}(blocks, {source!r})",
        f"pipe.load_components({keywords})",
        *([] if model.spec.is_distilled(model) else [f"pipe.guider.guidance_scale = {guidance!r}"]),
    ]


def _fetch_command(job: Job, destination: str) -> list[str]:
    """It makes a plain diffusers folder of the base model, whatever that was put together from."""
    chosen = job.settings.model_dump(include=MODEL_CHOICES, exclude_none=True)
    flags = (f"--{name}={_from_anywhere(text) if name in MODEL_PARTS else text}" for name, text in chosen.items())
    return ["dreamfleet", "fetch", _from_anywhere(job.model.source), destination, *flags]


def _from_anywhere(location: str) -> str:
    """A path that does not depend on the working folder. A Hub name or a URL stays as it is."""
    path = Path(location).expanduser()
    return str(path.absolute()) if path.exists() else location


def _sampling_code(job: Job) -> list[str]:
    settings, model = job.settings, job.model
    sampling = {
        "prompt": _prompt(job),
        **model.spec.size_arguments(settings.resolution, settings.resolution),
        "num_inference_steps": settings.num_inference_steps,
        **({} if model.spec.is_modular else model.spec.guidance_arguments(settings.validation_guidance_scale)),
        "max_sequence_length": settings.max_sequence_length if "max_sequence_length" in model.spec.defaults else None,
    }
    arguments = [f"    {name}={value!r}," for name, value in sampling.items() if value is not None]
    if references := _references(job):
        size = settings.resolution, settings.resolution
        pictures = [f"load_image({name!r}).resize({size})" for name in references]
        for name, code in model.spec.reference_arguments(pictures).items():
            arguments.append(f"    {name}={code if isinstance(code, str) else '[' + ', '.join(code) + ']'},")
    return ["pipe(", *arguments, ").images[0].save('picture.png')"]


def _references(job: Job) -> list[str]:
    """Names that stand for the user's own pictures."""
    return [f"before-{number}.png" for number, _ in enumerate(job.settings.reference_data_dir, 1)]


def _prompt(job: Job) -> str:
    return (*job.settings.validation_prompt, *trigger_phrases(job))[0]
