"""Write an export so that it appears whole or not at all."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from ..config import Settings
from ..models import Model
from ..models.headers import Shape
from ..models.layout import INDEX
from ..models.staging import staged
from .lora import LORA_FILE, write_lora
from .pipeline import write_pipeline


def write(
    settings: Settings, model: Model, shapes: Mapping[str, Shape], read: Callable[[str], Tensor], folder: Path
) -> list[str]:
    """Export the trained tensors into `folder`, beside whatever else it holds.

    `read` is called once for each name, in the order of `shapes`. Returns the relative paths of the files. The last is
    the one that loaders look for first, so that an export without it is no export.
    """
    writer, marker = (write_lora, LORA_FILE) if settings.method == "lora" else (write_pipeline, INDEX)
    with staged(folder, marker) as stage:
        writer(settings, model, shapes, read, stage.folder)
    return stage.files
