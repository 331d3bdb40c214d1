"""Refuse, with the cause, what cannot be trained, before a GPU is asked for anything."""

from collections.abc import Mapping
from typing import Any

from ..base.errors import BadInput
from ..config import Settings
from ..families import SPECS
from . import layout
from .headers import FLOATS, LFS_POINTER, TensorInfo, describe_impostor
from .model import Model

# "stable_diffusion" is diffusers' own module for the safety checker. Any other name is a file in the repository.
LIBRARIES = ("diffusers", "transformers", "stable_diffusion")
SUPPORTED = "Supported: " + "; ".join(spec.title for spec in SPECS.values()) + "."
OTHER_TASKS = {
    "Inpaint": "an inpainting model",
    "Fill": "an inpainting model",
    "Control": "a ControlNet or control model",
    "Edit": "an image-editing model",
    "Pix2Pix": "an image-editing model",
    "Upscale": "an upscaler",
    "Depth": "a depth-conditioned model",
    "Redux": "an image adapter",
}


def check_settings(settings: Settings) -> None:
    if settings.export_single_file and settings.method == "lora":
        raise BadInput("--export_single_file is for full fine-tunes. A LoRA is one file anyway: leave the flag out.")
    if settings.pretrained_lora_name_or_path and settings.method != "lora":
        raise BadInput("--pretrained_lora_name_or_path continues a LoRA, so it cannot go with --method full.")


def identify(index: dict[str, Any], source: str) -> str:
    """The family of the pipeline that a model_index.json describes."""
    pipeline = index.get("_class_name")
    listed = layout.listed_components(index)
    foreign = [f"{library}.py" for library, _ in listed.values() if library not in LIBRARIES]
    if foreign or isinstance(pipeline, list):
        raise BadInput(
            f"{source} needs code of its own ({', '.join(foreign) or 'a custom pipeline'}), "
            f"and code from a model repository is never run. {SUPPORTED}"
        )
    spec = SPECS[family := family_of(pipeline, source)]
    if missing := [component for component in spec.components if component not in listed]:
        raise BadInput(
            f"{source} has no {' and no '.join(missing)}, which a {pipeline} needs for training.{spec.if_incomplete}"
        )
    if (found := listed[spec.denoiser][1]) != spec.denoiser_class:
        raise BadInput(f"The {spec.denoiser} of {source} is a {found}, not a {spec.denoiser_class}. {SUPPORTED}")
    return family


def family_of(pipeline: object, source: str) -> str:
    for name, spec in SPECS.items():
        if pipeline in (spec.pipeline_class, *spec.sibling_pipelines):
            return name
    task = next((f"{task}, " for word, task in OTHER_TASKS.items() if word in str(pipeline)), "")
    raise BadInput(f"{source} is {task}a {pipeline}, which cannot be trained here. {SUPPORTED}")


def check_configs(model: Model) -> None:
    """All that can be told with no weights at hand."""
    for component in model.spec.components:
        if "quantization_config" in model.config(component):
            raise _quantised(f"The {component} of {model.source}", "its config has a quantization_config")
    for tokenizer in model.spec.tokenizers:
        _check_vocabulary(model, tokenizer)
    _check_channels(model)
    model.spec.check(model, model.source)


def check_model(model: Model) -> None:
    check_configs(model)
    for component in model.spec.networks:
        tensors = model.tensors(component)
        check_unquantised(tensors, f"The {component} of {model.source}")
        if not any(info.dtype in FLOATS for info in tensors.values()):
            raise BadInput(f"{model.source} has no weights in {component}/. Download or copy the whole model.")
        # What the common scripts leave behind when they save under ZeRO-3.
        if empty := [name for name, info in tensors.items() if not info.numel]:
            raise BadInput(f"In {model.source}, {component}.{empty[0]} is empty: the model was saved while sharded.")


def require_references_fit(model: Model, count: int, flag: str) -> None:
    most = len(model.spec.reference_frames)
    if not count and model.spec.needs_references:
        raise BadInput(f"{model.source} ({model.spec.title}) only edits pictures. Give it a {flag}.")
    if count > most > 0:
        raise BadInput(f"{model.spec.title} takes at most {most} of {flag}, and there are {count}.")
    if count > most:
        editors = "; ".join(spec.title for spec in SPECS.values() if spec.reference_frames)
        raise BadInput(
            f"{model.source} ({model.spec.title}) cannot edit pictures, so it takes no {flag}. These can: {editors}. "
            "For a single file of one of them, name its diffusers model as --base_pipeline."
        )


def check_unquantised(tensors: Mapping[str, TensorInfo], label: str) -> None:
    if narrow := {info.dtype for name, info in tensors.items() if info.itemsize == 1 and name.endswith("weight")}:
        raise _quantised(label, f"it holds {min(narrow)} weights")


def _quantised(label: str, evidence: str) -> BadInput:
    return BadInput(f"{label} is quantised ({evidence}), and cannot be trained. Use its fp32, fp16 or bf16 release.")


def _check_vocabulary(model: Model, tokenizer: str) -> None:
    folder = model.folder(tokenizer)
    # Without one, transformers makes an empty tokenizer and says nothing.
    files = [folder / name for name in ("tokenizer.json", "vocab.json", "spiece.model") if (folder / name).is_file()]
    if not files:
        raise BadInput(f"{folder} has no vocabulary. Download or copy the whole model.")
    with files[0].open("rb") as stream:
        start = stream.read(len(LFS_POINTER))
    if start in (LFS_POINTER, b""):
        raise BadInput(f"{files[0]} {describe_impostor(start)}")


def _check_channels(model: Model) -> None:
    """Inpainting and control models are often saved under the plain pipeline's name, but take extra channels."""
    vae, denoiser = model.config("vae"), model.config(model.denoiser)
    if vae.get("_class_name") != model.spec.vae_class:
        raise BadInput(f"The VAE of {model.source} is a {vae.get('_class_name')}, not the family's autoencoder.")
    expected = model.spec.latent_channels(vae) * model.spec.packing**2
    if (found := denoiser.get("in_channels", expected)) != expected:
        raise BadInput(
            f"The {model.denoiser} of {model.source} takes {found} channels and its VAE makes {expected}: it is an "
            "inpainting, Fill or control model, or the VAE is another family's. Use a text-to-image model."
        )
