"""Refuse, with the cause, what cannot be trained, before a GPU is asked for anything."""

from typing import Any

from ..errors import BadInput
from . import layout
from .catalog import ROWS, Row, row_for
from .headers import LFS_POINTER, TensorInfo, check_complete, describe_impostor
from .model import Model

# "stable_diffusion" is diffusers' own module for the safety checker. Any other name is a file in the repository.
LIBRARIES = ("diffusers", "transformers", "stable_diffusion")
SUPPORTED = "Supported: " + "; ".join(row.title for row in ROWS) + "."
OTHER_TASKS = {
    "Inpaint": "an inpainting model",
    "Fill": "an inpainting model",
    "Control": "a ControlNet or control model",
    "Kontext": "an image-editing model",
    "Pix2Pix": "an image-editing model",
    "Upscale": "an upscaler",
    "Depth": "a depth-conditioned model",
    "Redux": "an image adapter",
}


def identify(index: dict[str, Any], source: str) -> Row:
    """The family of the pipeline that a model_index.json describes."""
    pipeline = index.get("_class_name")
    listed = layout.listed_components(index)
    foreign = [f"{library}.py" for library, _ in listed.values() if library not in LIBRARIES]
    if foreign or isinstance(pipeline, list):
        raise BadInput(
            f"{source} needs code of its own ({', '.join(foreign) or 'a custom pipeline'}), "
            f"and code from a model repository is never run. {SUPPORTED}"
        )
    row = row_for(str(pipeline))
    if row is None:
        task = next((f"{task}, " for word, task in OTHER_TASKS.items() if word in str(pipeline)), "")
        raise BadInput(f"{source} is {task}a {pipeline}, which cannot be trained here. {SUPPORTED}")
    if missing := [component for component in row.components if component not in listed]:
        hint = " That is how SDXL's refiner looks: train the base model." if row.family == "sdxl" else ""
        raise BadInput(f"{source} has no {' and no '.join(missing)}, which a {pipeline} needs for training.{hint}")
    if (found := listed[row.denoiser][1]) != row.denoiser_class:
        raise BadInput(f"The {row.denoiser} of {source} is a {found}, not a {row.denoiser_class}. {SUPPORTED}")
    return row


def check_model(model: Model, *, weights: bool) -> None:
    """`weights` is false where files may end after their headers."""
    for component in model.row.components:
        if not model.folder(component).is_dir():
            raise BadInput(f"{model.source} has no {component}/ folder. Download or copy the whole model.")
        if "quantization_config" in model.config(component):
            raise _quantised(f"The {component} of {model.source}", "its config has a quantization_config")
    for tokenizer in model.row.tokenizers:
        _check_vocabulary(model, tokenizer)
    for component in model.row.networks:
        _check_weights(model, component, complete=weights)
    _check_variant(model)
    _check_channels(model)


def check_unquantised(tensors: dict[str, TensorInfo], label: str) -> None:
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


def _check_weights(model: Model, component: str, *, complete: bool) -> None:
    files = model.weight_files(component)
    if not files or not model.tensors(component):
        raise BadInput(f"{model.source} has no weights in {component}/. Download or copy the whole model.")
    if len(files) < (count := layout.shard_count(files[0].name)):
        raise BadInput(f"{model.source} has only {len(files)} of the {count} files of {component}/. Download the rest.")
    if complete:
        for file in files:
            check_complete(file)
    check_unquantised(model.tensors(component), f"The {component} of {model.source}")


def _check_variant(model: Model) -> None:
    found = {layout.variant_of(model.weight_files(component)[0].name) for component in model.row.networks}
    if model.variant and model.variant not in found:
        raise BadInput(f"{model.source} has no {model.variant} variant. Leave --variant out.")


def _check_channels(model: Model) -> None:
    """Inpainting and control models are often saved under the plain pipeline's name, but take extra channels."""
    vae, denoiser = model.config("vae"), model.config(model.denoiser)
    if "block_out_channels" not in vae:
        raise BadInput(f"The VAE of {model.source} is a {vae.get('_class_name')}, not the family's autoencoder.")
    expected = vae.get("latent_channels", 4) * model.row.packing**2
    if (found := denoiser.get("in_channels", expected)) != expected:
        raise BadInput(
            f"The {model.denoiser} of {model.source} takes {found} channels and its VAE makes {expected}: it is an "
            "inpainting, Fill or control model, or the VAE is another family's. Use a text-to-image model."
        )
    if denoiser.get("time_cond_proj_dim"):
        raise BadInput(f"{model.source} is a latent consistency model. Train the model that it was distilled from.")
