"""A LoRA in diffusers' format."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from ...base.errors import BadInput
from ...config import Settings
from ...models import Model, prediction
from ...models.headers import Shape, TensorFile
from ...models.layout import LORA_FILE
from ...models.weights import BaseWeights
from .precision import encode, export_dtype


def write_lora(
    settings: Settings, model: Model, shapes: Mapping[str, Shape], read: Callable[[str], Tensor], folder: Path
) -> None:
    _check_fit(model, shapes)
    dtype = export_dtype(settings, model.dtype(model.denoiser))
    keys = {name: _key(name, model) for name in shapes}
    entries = {keys[name]: (dtype, tuple(shape)) for name, shape in shapes.items()}
    metadata = {"lora_adapter_metadata": _peft_configs(settings, list(shapes)), **prediction.as_metadata(model)}
    file = TensorFile(folder / LORA_FILE, entries, metadata)
    for name, key in keys.items():
        file.write(key, [encode(name, read(name), dtype)])


def _check_fit(model: Model, shapes: Mapping[str, Shape]) -> None:
    base = BaseWeights(model)
    for name, shape in shapes.items():
        weight = name.rpartition(".lora_")[0] + ".weight"
        axis = 1 if name.endswith("lora_A.weight") else 0
        if weight not in base or base.info(weight).shape[axis] != shape[axis]:
            raise BadInput(f"{model.source} has no layer that {name} fits: it is not the model that was trained.")


def _key(name: str, model: Model) -> str:
    """LoRA files keep CLIP's `text_model.` level, which loaders drop where their transformers has none."""
    component, _, parameter = name.partition(".")
    if component in model.text_encoders and parameter.startswith("encoder."):
        return f"{component}.text_model.{parameter}"
    return name


def _peft_configs(settings: Settings, names: list[str]) -> str:
    """Each component's LoraConfig. Without it, diffusers takes alpha to equal the rank."""
    targets: dict[str, set[str]] = {}
    for name in names:
        component, _, module = name.rpartition(".lora_")[0].partition(".")
        # peft matches endings, so names without `text_model.` fit CLIP with and without that level.
        targets.setdefault(component, set()).add(module.removeprefix("text_model."))
    config = {"r": settings.rank, "lora_alpha": settings.lora_alpha or settings.rank}
    return json.dumps(
        {
            f"{component}.{key}": value
            for component, modules in targets.items()
            for key, value in (config | {"target_modules": sorted(modules)}).items()
        }
    )
