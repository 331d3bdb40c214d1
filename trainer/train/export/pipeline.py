"""A full fine-tune as a diffusers pipeline: the base model, with the trained tensors in place of its own."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...base.errors import BadInput
from ...config import Settings
from ...models import Model, TensorInfo, layout
from ...models.headers import ITEM_SIZES, Shape, TensorFile
from ...models.weights import DTYPES, stored_name
from .precision import encode, export_dtype, recode

SHARD_BYTES = 5 * 10**9


def write_pipeline(
    settings: Settings, model: Model, shapes: Mapping[str, Shape], read: Callable[[str], Tensor], folder: Path
) -> None:
    base = {component: model.tensors(component) for component in model.components}
    trained = {name: _place(name, shape, base, model) for name, shape in shapes.items()}

    files = {}
    for component in base:
        _copy_descriptions(settings, model, component, folder / component)
        files[component] = _lay_out(settings, base[component], folder / component, model.weights_stem(component))

    # The trained tensors come first, because the other ranks wait for them and not for the rest.
    for name, (component, stored) in trained.items():
        dtype = export_dtype(settings, base[component].pop(stored).dtype)
        files[component][stored].write(stored, [encode(name, read(name), dtype)])
    for component, frozen in base.items():
        for stored, info in frozen.items():
            chunks = recode(f"{component}.{stored}", info, export_dtype(settings, info.dtype))
            files[component][stored].write(stored, chunks)

    _write_json(folder / layout.INDEX, model.portable_index)


def _place(name: str, shape: Shape, base: dict[str, dict[str, TensorInfo]], model: Model) -> tuple[str, str]:
    component, _, parameter = name.partition(".")
    stored = stored_name(parameter, base.get(component, {}))
    if stored is None or base[component][stored].shape != tuple(shape):
        raise BadInput(f"{model.source} has no {name} of shape {tuple(shape)}: it is not the model that was trained.")
    return component, stored


def _copy_descriptions(settings: Settings, model: Model, component: str, folder: Path) -> None:
    folder.mkdir()
    for name in filter(layout.is_description, layout.files_in(model.folder(component))):
        shutil.copyfile(model.folder(component) / name, folder / name)
    if (folder / "config.json").is_file() and model.weight_files(component):
        config = layout.read_json(folder / "config.json")
        config.pop("_name_or_path", None)
        # transformers loads in the precision that the config names.
        dtype = str(DTYPES[export_dtype(settings, model.dtype(component))]).removeprefix("torch.")
        _write_json(folder / "config.json", config | {key: dtype for key in ("dtype", "torch_dtype") if key in config})


def _lay_out(settings: Settings, tensors: dict[str, TensorInfo], folder: Path, stem: str) -> dict[str, TensorFile]:
    """Start a component's weight files, and say which of them each tensor goes to."""
    shards: list[dict[str, tuple[str, Shape]]] = []
    total = room = 0
    for name, info in sorted(tensors.items()):
        dtype = export_dtype(settings, info.dtype)
        size = info.numel * ITEM_SIZES[dtype]
        if not shards or size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = (dtype, info.shape)
        total, room = total + size, room - size

    files: dict[str, TensorFile] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        files |= dict.fromkeys(shard, TensorFile(folder / f"{stem}{part}.safetensors", shard))
    if len(shards) > 1:
        weight_map = {name: file.path.name for name, file in files.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        _write_json(folder / f"{stem}.safetensors.index.json", index)
    return files


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
