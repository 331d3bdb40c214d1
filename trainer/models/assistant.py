"""The LoRA that undoes a model's distillation while it is trained."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from ..base.errors import BadInput
from .layout import LORA_FILE
from .lora import Adapter, read_adapters
from .model import Model
from .sources import locate


def read_assistant(location: str, model: Model, cache_dir: Path) -> dict[str, Adapter]:
    """Its adapters, by the path of their layer in the denoiser. It may be in any format that a run can start from."""
    source = locate(location, cache_dir)
    path = source.only_file("LoRA", usual=LORA_FILE)
    adapters = read_adapters(source, path, source.tensors([path], weights=True), model)
    for name, adapter in adapters.items():
        if not name.startswith(f"{model.denoiser}.") or len(adapter.shape) != 2:
            raise BadInput(
                f"{source.label} adapts {name}, and an assistant may adapt only the {model.denoiser}'s linear layers. "
                "Use one that was made for training this model."
            )
    return {name.partition(".")[2]: adapter for name, adapter in adapters.items()}


def digest_of(adapters: Mapping[str, Adapter]) -> str:
    """Runs store it, so what goes into it must not change."""
    digest = hashlib.sha256()
    for name, adapter in sorted(adapters.items()):
        digest.update(f"{name} {float(adapter.scale)}".encode() + adapter.down.tobytes() + adapter.up.tobytes())
    return digest.hexdigest()
