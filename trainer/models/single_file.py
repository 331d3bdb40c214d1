"""Models as one file, in the layout of their authors' release: what ComfyUI and A1111 use.

Such a file has no configs and no tokenizers. A diffusers pipeline of the same architecture supplies those, and its
headers say which tensors to look for.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base.errors import BadInput
from ..families import SPECS, naming
from ..families.naming import DENOISER, Config, Section
from .checks import SUPPORTED, check_unquantised
from .headers import TensorInfo
from .lazy import LazyTensor, swap_halves, write_tensors
from .model import Model

Tensors = Mapping[str, TensorInfo]

SINGLE_FILE = "model.safetensors"
DERIVED = ("position_ids", "encoder.embed_tokens.weight")
"""Stored by some versions of transformers and needed by none."""
BARE_VAE = Section(("", "first_stage_model.", "vae."), naming.vae)


def check_kind(tensors: Tensors, label: str) -> None:
    """Refuse what is no text-to-image model, before anything is downloaded for it."""
    denoiser = _denoiser(tensors)
    if any("lora_" in key or ".lora." in key for key in denoiser):
        raise BadInput(f"{label} is a LoRA. Name its base model here, and it as --pretrained_lora_name_or_path.")
    if any("controlnet_" in key or "input_hint_block" in key for key in denoiser):
        raise BadInput(f"{label} is a ControlNet, which cannot be trained here. Use a text-to-image model.")
    if any(spec.takes_extra_channels(_shapes(denoiser)) for spec in SPECS.values()):
        raise BadInput(f"{label} is an inpainting, Fill or control model. Use a text-to-image model.")
    if any(key.startswith("edm_") for key in tensors):
        raise BadInput(f"{label} is an EDM model, such as Playground 2.5 or CosXL. {SUPPORTED}")
    check_unquantised(denoiser, label)


def usual_pipeline(tensors: Tensors, label: str) -> str:
    """The Hub model with this file's architecture, where its tensors leave no doubt."""
    shapes = _shapes(_denoiser(tensors))
    if usual := next(filter(None, (spec.usual_pipeline(shapes) for spec in SPECS.values())), None):
        return usual
    raise BadInput(
        f"{label} is not one of the models that are recognised in a single file. "
        "Add --base_pipeline with the diffusers model that it derives from."
    )


def scheduler_changes(tensors: Tensors) -> dict[str, Any]:
    """By convention, empty tensors with these names mark a UNet that was tuned for another objective."""
    marks: dict[str, Config] = {
        "v_pred": {"prediction_type": "v_prediction"},
        "ztsnr": {"rescale_betas_zero_snr": True},
    }
    return {key: value for mark, changes in marks.items() if mark in tensors for key, value in changes.items()}


def extract(tensors: Tensors, section: Section, wanted: Tensors, config: Config, label: str) -> dict[str, LazyTensor]:
    """A component's tensors under diffusers' names, in the shapes of `wanted`. Empty if the file has none of them."""
    names = [name for name in wanted if not name.endswith(DERIVED)]
    if "" in section.prefixes and all(name in tensors for name in names):
        section = Section(("",), naming.unchanged)
    groups = naming.originals(section.scheme, names, config)
    prefix = max(section.prefixes, key=lambda prefix: sum(_find(tensors, prefix + key) is not None for key in groups))
    found = {key: info for key in groups if (info := _find(tensors, prefix + key))}
    if not found:
        return {}
    check_unquantised(found, label)

    extracted = {}
    for key, parts in groups.items():
        if key not in found:
            raise BadInput(f"{label} lacks {prefix}{key}.")
        info, shapes = found[key], [wanted[name].shape for name, _ in parts]
        stacked = (sum(shape[0] for shape in shapes), *shapes[0][1:]) if len(parts) > 1 else shapes[0]
        if _squeeze(info.shape) != _squeeze(stacked[::-1] if parts[0][1].transposed else stacked):
            raise BadInput(f"In {label}, {prefix}{key} has the shape {info.shape}, not {stacked}.")
        row = 0
        for (name, place), shape in zip(parts, shapes, strict=True):
            piece = info
            if len(parts) > 1:
                piece, row = info.rows(row, row + shape[0]), row + shape[0]
            extracted[name] = LazyTensor(shape, swap_halves(piece) if place.swapped else (piece,), place.transposed)
    return extracted


def check_denoiser(tensors: Tensors, extracted: Mapping[str, LazyTensor], label: str) -> None:
    """One with more layers than the pipeline's would otherwise load, without them."""
    if not extracted:
        raise BadInput(f"{label} holds no such denoiser.")
    used = {piece.offset for made in extracted.values() for piece in made.pieces}
    if left := [key for key, info in _denoiser(tensors).items() if key.endswith(".weight") and info.offset not in used]:
        raise BadInput(f"{label} has {left[0]}, for which there is no place.")


def pack(tensors: Tensors, section: Section, config: Config) -> dict[str, LazyTensor]:
    """The reverse of `extract`."""
    groups = naming.originals(section.scheme, [name for name in tensors if not name.endswith(DERIVED)], config)
    return {
        section.prefixes[0] + key: _stack([tensors[name] for name, _ in parts], parts[0][1])
        for key, parts in groups.items()
    }


def write_single_file(model: Model, path: Path) -> None:
    made: dict[str, LazyTensor] = {}
    for component, section in model.spec.sections(model.config(model.denoiser)).items():
        if section.exported:
            made |= pack(model.tensors(component), section, model.config(component))
    scheduler, empty = model.config("scheduler"), LazyTensor.of(TensorInfo((0,), "F32", path, 0))
    if scheduler.get("prediction_type") == "v_prediction":
        made["v_pred"] = empty
    if scheduler.get("rescale_betas_zero_snr"):
        made["ztsnr"] = empty
    write_tensors(path, made)


def _stack(infos: list[TensorInfo], place: naming.Place) -> LazyTensor:
    shape = (sum(info.shape[0] for info in infos), *infos[0].shape[1:])
    if place.transposed:
        return LazyTensor(shape[::-1], tuple(infos), transposed=True)
    if place.convolution:
        shape = (*shape[:2], 1, 1)
    return LazyTensor(shape, swap_halves(infos[0]) if place.swapped else tuple(infos))


def _denoiser(tensors: Tensors) -> dict[str, TensorInfo]:
    others = ("vae.", "first_stage_model.", "text_encoders.")
    inside = {key.removeprefix(DENOISER): info for key, info in tensors.items() if key.startswith(DENOISER)}
    return inside or {key: info for key, info in tensors.items() if not key.startswith(others)}


def _find(tensors: Tensors, key: str) -> TensorInfo | None:
    """Early files have no `text_model.` level, and ComfyUI saves a norm's `scale` as `weight`."""
    spellings = (key, key.replace(".text_model.", "."), key.replace("_norm.scale", "_norm.weight"))
    return next((tensors[spelling] for spelling in spellings if spelling in tensors), None)


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {key: info.shape for key, info in tensors.items()}


def _squeeze(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
