"""A LoRA in kohya's format, made from the one in diffusers' format."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...config import Settings
from ...models import Model, TensorInfo
from ...models.headers import Shape, TensorFile, read_header
from ...models.kohya import Layer, kohya_layers
from ...models.weights import to_tensor
from .metadata import lora_metadata
from .precision import encode

# diffusers' loader, given a folder, prefers the file whose name ends in "pytorch_lora_weights.safetensors".
KOHYA_FILE = "pytorch_lora_weights_kohya.safetensors"


def write_kohya(settings: Settings, model: Model, native: Path, triggers: Sequence[str]) -> None:
    """Layers that the original fuses become one of n times the rank and alpha, which computes exactly the same."""
    tensors = read_header(native).tensors
    dtype = next(iter(tensors.values())).dtype
    adapted = {
        name: layer
        for name, layer in kohya_layers(model).items()
        if any(_find(tensors, layer, module, "A") for module in layer.modules)
    }
    entries: dict[str, tuple[str, Shape]] = {}
    for name, layer in adapted.items():
        rank, (_, *inputs) = len(layer.modules) * settings.rank, layer.shapes[0]
        rows = sum(shape[0] for shape in layer.shapes)
        entries[f"{name}.lora_down.weight"] = (dtype, (rank, *inputs))
        entries[f"{name}.lora_up.weight"] = (dtype, (rows, rank, *[1] * len(inputs[1:])))
        entries[f"{name}.alpha"] = ("F32", ())

    alpha = float(settings.lora_alpha or settings.rank)
    file = TensorFile(native.with_name(KOHYA_FILE), entries, lora_metadata(settings, model, triggers))
    for name, layer in adapted.items():
        down, up = _fuse(tensors, layer, settings.rank)
        values = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(alpha * len(layer.modules))}
        for role, value in values.items():
            key = f"{name}.{role}"
            file.write(key, [encode(key, value, entries[key][0])])


def _fuse(tensors: dict[str, TensorInfo], layer: Layer, rank: int) -> tuple[Tensor, Tensor]:
    def matrix(module: str, half: str, rows: int, columns: int) -> Tensor:
        info = _find(tensors, layer, module, half)
        return to_tensor(info.read(), info.dtype).float().view(rows, columns) if info else torch.zeros(rows, columns)

    parts = list(zip(layer.modules, layer.shapes, strict=True))
    down = torch.cat([matrix(module, "A", rank, torch.Size(shape[1:]).numel()) for module, shape in parts])
    up = torch.block_diag(*[matrix(module, "B", shape[0], rank) for module, shape in parts])
    return down, up.roll(len(up) // 2, dims=0) if layer.swapped else up


def _find(tensors: dict[str, TensorInfo], layer: Layer, module: str, half: str) -> TensorInfo | None:
    key = f"{layer.component}.{{}}{module}.lora_{half}.weight"
    return tensors.get(key.format("")) or tensors.get(key.format("text_model."))
