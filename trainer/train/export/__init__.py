"""Trained weights in the forms that other programs load. An export appears whole or not at all."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from ...config import Settings
from ...models import Model
from ...models.headers import Shape
from ...models.layout import INDEX, LORA_FILE
from ...models.single_file import SINGLE_FILE, write_single_file
from ...models.staging import staged
from .kohya import write_kohya
from .lora import write_lora
from .pipeline import write_pipeline

log = logging.getLogger(__name__)


def write(
    settings: Settings,
    model: Model,
    shapes: Mapping[str, Shape],
    read: Callable[[str], Tensor],
    folder: Path,
    triggers: Sequence[str] = (),
    before_showing: Callable[[], None] = lambda: None,
) -> list[str]:
    """Export the trained tensors into `folder`, beside whatever else it holds.

    `read` is called once for each name, in the order of `shapes`. Returns the relative paths of the files. The last is
    the one that loaders look for first, so that an export without it is no export. `triggers` are the phrases that
    were trained on, which the settings cannot tell: captions replace the instance prompt. Once the files are
    written, `before_showing` may hold them back, or discard them by raising.
    """
    with staged(folder, LORA_FILE if settings.method == "lora" else INDEX) as stage:
        if settings.method == "lora":
            write_lora(settings, model, shapes, read, stage.folder)
            write_kohya(settings, model, stage.folder / LORA_FILE, triggers)
        else:
            write_pipeline(settings, model, shapes, read, stage.folder)
            if settings.export_single_file:
                exported = Model(path=stage.folder, source=str(folder), family=model.family)
                write_single_file(exported, stage.folder / SINGLE_FILE)
        before_showing()
    if settings.method == "full" and SINGLE_FILE not in stage.files and (folder / SINGLE_FILE).exists():
        log.warning("%s is from an earlier export. --export_single_file would renew it.", folder / SINGLE_FILE)
    return stage.files
