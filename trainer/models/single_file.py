"""Models as one file, in the layout of their authors' release: what ComfyUI and A1111 use.

Such a file has no configs and no tokenizers. A diffusers pipeline of the same architecture supplies those, and its
headers say which tensors to look for.
"""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..base.errors import BadInput
from ..families import SPECS, naming
from ..families.naming import DENOISER, Config, Section
from . import prediction
from .checks import SUPPORTED, check_unquantised
from .fp8 import FP8
from .headers import TensorInfo
from .lazy import LazyTensor, swap_halves, write_tensors
from .model import Model

Tensors = Mapping[str, TensorInfo]

SINGLE_FILE = "model.safetensors"
DERIVED = ("position_ids", "encoder.embed_tokens.weight")
"""Stored by some versions of transformers and needed by none."""
TEXT_ENCODERS = ("cond_stage_model.", "conditioner.", "text_encoders.")
BARE_VAE = Section(("", "first_stage_model.", "vae."), naming.vae)
DECODER = re.compile(r"^(model\.|language_model\.)*(?=(layers|embed_tokens|norm)\.)")
"""Begins the names of a language model's tensors, other than those of its head and its vision tower."""


def is_lora(tensors: Tensors) -> bool:
    return any(word in key for key in _denoiser(tensors) for word in ("lora_", ".lora.", "_lora", "lokr_", "hada_"))


def check_kind(tensors: Tensors, label: str) -> None:
    """Refuse what is no text-to-image model, before anything is downloaded for it. fp8 is `widened` already."""
    denoiser = _denoiser(tensors)
    if is_lora(tensors):
        raise BadInput(f"{label} is a LoRA. Name its base model here, and it as --pretrained_lora_name_or_path.")
    if any("controlnet_" in key or "input_hint_block" in key for key in denoiser):
        raise BadInput(f"{label} is a ControlNet, which cannot be trained here. Use a text-to-image model.")
    if any(spec.takes_extra_channels(_shapes(denoiser)) for spec in SPECS.values()):
        raise BadInput(f"{label} is an inpainting, Fill or control model. Use a text-to-image model.")
    if any(key.startswith("edm_") for key in tensors):
        raise BadInput(f"{label} is an EDM model, such as Playground 2.5 or CosXL. {SUPPORTED}")
    if narrow := [key for key, info in denoiser.items() if info.dtype in FP8 and key.endswith("weight")]:
        raise BadInput(
            f"{label} is quantised: {narrow[0]} is in fp8, with scales of a kind that is not read. "
            "Use a file in bf16, in plain fp8, or with one scale_weight or weight_scale for each whole layer."
        )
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


def extract(tensors: Tensors, section: Section, wanted: Tensors, config: Config, label: str) -> dict[str, LazyTensor]:
    """A component's tensors under diffusers' names, in the shapes of `wanted`. Empty if the file has none of them."""
    groups = naming.originals(section.scheme, [name for name in wanted if not name.endswith(DERIVED)], config)
    keys = [*groups, *wanted]
    prefix = max(section.prefixes, key=lambda prefix: sum(_find(tensors, prefix + key) is not None for key in keys))
    found = {key: info for key in keys if (info := _find(tensors, prefix + key))}
    if not found and not any(key.endswith("weight") for key in held(tensors, section)):
        return {}
    check_unquantised(found, label)

    extracted: dict[str, LazyTensor] = {}
    for key, parts in groups.items():
        if key in found:
            extracted |= _unstack(found[key], parts, wanted, f"In {label}, {prefix}{key}")
            continue
        for name, _ in parts:  # converters leave some tensors, or all, as diffusers names them and lays them out
            if name not in found:
                raise BadInput(f"{label} lacks {prefix}{key}.")
            extracted |= _unstack(found[name], [(name, naming.Place(name))], wanted, f"In {label}, {prefix}{name}")
    return extracted


def held(tensors: Tensors, section: Section) -> dict[str, TensorInfo]:
    """All that lies under a section's prefixes, whether or not it can be read."""
    prefixes = tuple(filter(None, section.prefixes))
    return {key: info for key, info in tensors.items() if key.startswith(prefixes)}


def language_model(tensors: Tensors) -> Section | None:
    """Where ComfyUI has bundled one, under a name for its make and size."""
    found = (re.fullmatch(r"(text_encoders\..+\.)model\.embed_tokens\.weight", key) for key in tensors)
    match = next(filter(None, found), None)
    return Section((match[1],), lambda name, _: naming.Place(DECODER.sub("model.", name))) if match else None


def stray_text_encoder(tensors: Tensors, sections: Iterable[Section]) -> str | None:
    """A weight of a text encoder that lies in none of the sections."""
    strays = tensors.keys() - {key for section in sections for key in held(tensors, section)}
    return min((key for key in strays if key.startswith(TEXT_ENCODERS) and key.endswith("weight")), default=None)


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
    write_tensors(path, made, prediction.as_metadata(model))


def _unstack(
    info: TensorInfo, parts: list[tuple[str, naming.Place]], wanted: Tensors, label: str
) -> dict[str, LazyTensor]:
    shapes = [wanted[name].shape for name, _ in parts]
    stacked = (sum(shape[0] for shape in shapes), *shapes[0][1:]) if len(parts) > 1 else shapes[0]
    stacked = (math.prod(stacked),) if parts[0][1].flat else stacked
    if _squeeze(info.shape) != _squeeze(stacked[::-1] if parts[0][1].transposed else stacked):
        raise BadInput(f"{label} has the shape {info.shape}, not {stacked}.")
    made, row = {}, 0
    for (name, place), shape in zip(parts, shapes, strict=True):
        piece = info
        if len(parts) > 1:
            piece, row = info.rows(row, row + shape[0]), row + shape[0]
        made[name] = LazyTensor(shape, swap_halves(piece) if place.swapped else (piece,), place.transposed)
    return made


def _stack(infos: list[TensorInfo], place: naming.Place) -> LazyTensor:
    shape = (sum(info.shape[0] for info in infos), *infos[0].shape[1:])
    if place.transposed:
        return LazyTensor(shape[::-1], tuple(infos), transposed=True)
    if place.flat:
        shape = (math.prod(shape),)
    if place.convolution:
        shape = (*shape[:2], 1, 1)
    return LazyTensor(shape, swap_halves(infos[0]) if place.swapped else tuple(infos))


def _denoiser(tensors: Tensors) -> dict[str, TensorInfo]:
    others = ("vae.", "first_stage_model.", "text_encoders.")
    inside = {key.removeprefix(DENOISER): info for key, info in tensors.items() if key.startswith(DENOISER)}
    return inside or {key: info for key, info in tensors.items() if not key.startswith(others)}


def _find(tensors: Tensors, key: str) -> TensorInfo | None:
    return next((tensors[spelling] for spelling in naming.spellings(key) if spelling in tensors), None)


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {key: info.shape for key, info in tensors.items()}


def _squeeze(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
