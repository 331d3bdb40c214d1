"""Models as one file, in the layout of their authors' release: what ComfyUI and A1111 use.

Such a file has no configs and no tokenizers. A diffusers pipeline of the same architecture supplies those, and its
headers say which tensors to look for.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadInput
from . import naming
from .checks import SUPPORTED, check_unquantised
from .headers import TensorInfo
from .model import Model
from .naming import Config, Scheme
from .patchwork import Patchwork, swap_halves, write_patchworks

Tensors = Mapping[str, TensorInfo]

SINGLE_FILE = "model.safetensors"
DENOISER = "model.diffusion_model."
DERIVED = ("position_ids", "encoder.embed_tokens.weight")
"""Stored by some versions of transformers and needed by none."""


@dataclass(frozen=True)
class Section:
    """Where one component lies in a single file."""

    prefixes: tuple[str, ...]
    """The first is the one that we write."""
    scheme: Scheme
    exported: bool = True


BARE_VAE = Section(("", "first_stage_model.", "vae."), naming.vae)


def sections(family: str, denoiser: Config) -> dict[str, Section]:
    vae = Section(("first_stage_model.", "vae."), naming.vae, exported=not family.startswith("flux"))
    t5 = Section(("text_encoders.t5xxl.transformer.",), naming.unchanged, exported=False)
    clip_l = Section(("text_encoders.clip_l.transformer.",), naming.clip, exported=family == "sd3")
    match family:
        case "sd" if denoiser.get("use_linear_projection"):
            encoders = {"text_encoder": Section(("cond_stage_model.model.",), naming.open_clip)}
        case "sd":
            encoders = {"text_encoder": Section(("cond_stage_model.transformer.",), naming.clip)}
        case "sdxl":
            encoders = {
                "text_encoder": Section(("conditioner.embedders.0.transformer.",), naming.clip),
                "text_encoder_2": Section(("conditioner.embedders.1.model.",), naming.open_clip),
            }
        case "sd3":
            clip_g = Section(("text_encoders.clip_g.transformer.",), naming.clip)
            encoders = {"text_encoder": clip_l, "text_encoder_2": clip_g, "text_encoder_3": t5}
        case "flux":
            encoders = {"text_encoder": clip_l, "text_encoder_2": t5}
        case _:
            encoders = {}
    prefixes = ("", DENOISER) if family.startswith("flux") else (DENOISER, "")
    name = "unet" if naming.DENOISERS[family] is naming.unet else "transformer"
    return {name: Section(prefixes, naming.DENOISERS[family]), "vae": vae, **encoders}


def check_kind(tensors: Tensors, label: str) -> None:
    """Refuse what is no text-to-image model, before anything is downloaded for it."""
    denoiser = _denoiser(tensors)
    entry = denoiser.get("input_blocks.0.0.weight")
    if any("lora_" in key or ".lora." in key for key in denoiser):
        raise BadInput(f"{label} is a LoRA. Name its base model here, and it as --pretrained_lora_name_or_path.")
    if any("controlnet_" in key or "input_hint_block" in key for key in denoiser):
        raise BadInput(f"{label} is a ControlNet, which cannot be trained here. Use a text-to-image model.")
    if (entry and entry.shape[1] != 4) or ("vector_in.in_layer.weight" in denoiser and _width(denoiser, "img_in") > 64):
        raise BadInput(f"{label} is an inpainting, Fill or control model. Use a text-to-image model.")
    if any(key.startswith("edm_") for key in tensors):
        raise BadInput(f"{label} is an EDM model, such as Playground 2.5 or CosXL. {SUPPORTED}")
    check_unquantised(denoiser, label)


def usual_pipeline(tensors: Tensors, label: str) -> str:
    """The Hub model with this file's architecture, where its tensors leave no doubt."""
    denoiser = _denoiser(tensors)
    if "vector_in.in_layer.weight" in denoiser and "double_blocks.0.img_attn.qkv.weight" in denoiser:
        return f"black-forest-labs/FLUX.1-{'dev' if 'guidance_in.in_layer.weight' in denoiser else 'schnell'}"
    context = _width(denoiser, "middle_block.1.transformer_blocks.0.attn2.to_k")
    if context == 768:
        return "stable-diffusion-v1-5/stable-diffusion-v1-5"
    if context == 2048:
        return "stabilityai/stable-diffusion-xl-base-1.0"
    raise BadInput(
        f"{label} is not SD 1.x, SDXL or FLUX.1, the models that are recognised in a single file. For SD 2.x, SD3 or "
        "FLUX.2 klein, add --base_pipeline with the diffusers model that it derives from."
    )


def scheduler_changes(tensors: Tensors) -> dict[str, Any]:
    """By convention, empty tensors with these names mark a UNet that was tuned for another objective."""
    marks: dict[str, Config] = {
        "v_pred": {"prediction_type": "v_prediction"},
        "ztsnr": {"rescale_betas_zero_snr": True},
    }
    return {key: value for mark, changes in marks.items() if mark in tensors for key, value in changes.items()}


def extract(tensors: Tensors, section: Section, wanted: Tensors, config: Config, label: str) -> dict[str, Patchwork]:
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
            extracted[name] = Patchwork(shape, swap_halves(piece) if place.swapped else (piece,), place.transposed)
    return extracted


def check_denoiser(tensors: Tensors, extracted: Mapping[str, Patchwork], label: str) -> None:
    """One with more layers than the pipeline's would otherwise load, without them."""
    if not extracted:
        raise BadInput(f"{label} holds no such denoiser.")
    used = {piece.offset for made in extracted.values() for piece in made.pieces}
    if left := [key for key, info in _denoiser(tensors).items() if key.endswith(".weight") and info.offset not in used]:
        raise BadInput(f"{label} has {left[0]}, for which there is no place.")


def pack(tensors: Tensors, section: Section, config: Config) -> dict[str, Patchwork]:
    """The reverse of `extract`."""
    groups = naming.originals(section.scheme, [name for name in tensors if not name.endswith(DERIVED)], config)
    return {
        section.prefixes[0] + key: _stack([tensors[name] for name, _ in parts], parts[0][1])
        for key, parts in groups.items()
    }


def write_single_file(model: Model, path: Path) -> None:
    made: dict[str, Patchwork] = {}
    for component, section in sections(model.family, model.config(model.denoiser)).items():
        if section.exported:
            made |= pack(model.tensors(component), section, model.config(component))
    scheduler, empty = model.config("scheduler"), Patchwork.of(TensorInfo((0,), "F32", path, 0))
    if scheduler.get("prediction_type") == "v_prediction":
        made["v_pred"] = empty
    if scheduler.get("rescale_betas_zero_snr"):
        made["ztsnr"] = empty
    write_patchworks(path, made)


def _stack(infos: list[TensorInfo], place: naming.Place) -> Patchwork:
    shape = (sum(info.shape[0] for info in infos), *infos[0].shape[1:])
    if place.transposed:
        return Patchwork(shape[::-1], tuple(infos), transposed=True)
    if place.convolution:
        shape = (*shape[:2], 1, 1)
    return Patchwork(shape, swap_halves(infos[0]) if place.swapped else tuple(infos))


def _denoiser(tensors: Tensors) -> dict[str, TensorInfo]:
    others = ("vae.", "first_stage_model.", "text_encoders.")
    inside = {key.removeprefix(DENOISER): info for key, info in tensors.items() if key.startswith(DENOISER)}
    return inside or {key: info for key, info in tensors.items() if not key.startswith(others)}


def _find(tensors: Tensors, key: str) -> TensorInfo | None:
    """Early SD 1.x files have no `text_model.` level, and ComfyUI saves Flux's norms as `weight`."""
    spellings = (key, key.replace(".text_model.", "."), key.replace("_norm.scale", "_norm.weight"))
    return next((tensors[spelling] for spelling in spellings if spelling in tensors), None)


def _width(tensors: Tensors, layer: str) -> int:
    return info.shape[-1] if (info := tensors.get(f"{layer}.weight")) else 0


def _squeeze(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
