"""Put a set of files into a folder, so that a reader finds the old set, none, or the whole new one."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.errors import Failure
from ..config import Settings
from . import layout
from .model import Model
from .single_file import SINGLE_FILE

STAGE = ".partial-model"
WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")

LORA_FILES = (layout.LORA_FILE, "pytorch_lora_weights_kohya.safetensors")
MODEL_INPUTS = (
    "pretrained_model_name_or_path",
    "base_pipeline",
    "pretrained_vae_model_name_or_path",
    "pretrained_lora_name_or_path",
)


def model_inputs(settings: Settings) -> dict[str, str | None]:
    return {f"--{name}": getattr(settings, name) for name in MODEL_INPUTS}


def export_names(settings: Mapping[str, Any], model: Model) -> list[str]:
    """What an export with these settings takes up in its folder."""
    if settings.get("method") == "lora":
        return list(LORA_FILES)
    return pipeline_names(model) + ([SINGLE_FILE] if settings.get("export_single_file") else [])


def pipeline_names(model: Model) -> list[str]:
    """Whole folders, since a loader would mix what they held before with what is new."""
    return [layout.INDEX, *(f"{component}/*" for component in model.components)]


@dataclass
class Stage:
    folder: Path
    files: list[str] = field(default_factory=list)
    """Once committed: what was written, as relative paths, with the marker last."""


@contextmanager
def staged(folder: Path, marker: str) -> Iterator[Stage]:
    """What is written into the stage takes the place of its namesakes in `folder`.

    The set counts only while its `marker` exists, so that file is the first to go and the last to come.
    """
    stage = Stage(folder / STAGE)
    shutil.rmtree(stage.folder, ignore_errors=True)
    try:
        stage.folder.mkdir(parents=True)
        yield stage
        files = [file.relative_to(stage.folder).as_posix() for file in stage.folder.rglob("*") if file.is_file()]
        stage.files = sorted(files, key=lambda name: (name == marker, name))
        for name in files:
            with (stage.folder / name).open("rb") as stream:
                os.fsync(stream)
        earlier = [f"{part}/{name}" for part in _components(files) for name in layout.files_in(folder / part)]
        for name in [marker, *superseded(earlier, files)]:
            (folder / name).unlink(missing_ok=True)
        for name in stage.files:
            (folder / name).parent.mkdir(exist_ok=True)
            (stage.folder / name).replace(folder / name)
    except OSError as error:
        raise Failure(f"Could not write the model to {folder}: {error}. Check its free space and rights.") from error
    finally:
        shutil.rmtree(stage.folder, ignore_errors=True)


def superseded(earlier: Iterable[str], files: list[str]) -> list[str]:
    """Weights of an earlier set that was sharded differently, which a loader might take for the new ones."""
    components = _components(files)
    return [
        path
        for path in set(earlier).difference(files)
        if path.rpartition("/")[0] in components and WEIGHTS.fullmatch(path.rpartition("/")[2])
    ]


def _components(files: list[str]) -> set[str]:
    return {name.rpartition("/")[0] for name in files} - {""}
