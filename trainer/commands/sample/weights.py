"""What `sample` is pointed at: a run, a checkpoint, a LoRA or a whole model, as a model and perhaps a LoRA's file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base import storage
from ...base.errors import BadInput
from ...config import Settings
from ...models import Model, open_model
from ...models.headers import read_header
from ...models.layout import INDEX, LORA_FILE, MODULAR_INDEX
from ...models.single_file import is_lora
from ...models.sources import WEIGHT_SUFFIXES, locate
from ...report.usage import MODEL_CHOICES
from ...state.catalog import Saved, complete_manifests, folder_of
from ...state.manifest import MANIFEST
from ...state.record import read_record
from .. import export

BASE = "pretrained_model_name_or_path"
OF_TRAINING_ONLY = ("work_dir", "pretrained_lora_name_or_path")
"""Locations that a sample can do without, and that may be gone by now."""
OTHER_PHOTOS = {"subjects": (), "dataset_name": None, "train_data_dir": None}
UNNAMED = "the subject"
"""In place of an instance prompt, which settings must have."""

Opened = tuple[Model, Path | None]


@dataclass(frozen=True)
class TrainedWeights(ABC):
    location: str
    settings: Settings
    overrides: dict[str, Any]

    @abstractmethod
    def open(self, cache_dir: Path, scratch: Path) -> Opened:
        """The files may be in `scratch`."""


def find_weights(location: str, overrides: dict[str, Any], cache_dir: Path) -> TrainedWeights:
    """Reads records and headers, and no weights."""
    is_prefix = storage.is_remote(location) and not location.lower().endswith(WEIGHT_SUFFIXES)
    if is_prefix or Path(location).expanduser().is_dir():
        store = storage.open_with_retries(location)
        if record := read_record(store):
            return RunWeights(location, _of_run(record.settings, location, overrides), overrides, record.state)
        if MANIFEST in store.list(MANIFEST) or store.list("shard-0"):
            return CheckpointWeights(
                location, _of_run(Saved.at(store).manifest().settings, location, overrides), overrides
            )
    try:
        source = locate(location, cache_dir)
        is_pipeline = not source.file and not {INDEX, MODULAR_INDEX}.isdisjoint(source.files_in())
        adapts = not is_pipeline and is_lora(source.tensors([source.only_file("weights", LORA_FILE)], weights=False))
    except BadInput as error:
        raise BadInput(f"{location} is not the output of a run, a checkpoint, a LoRA or a model. {error}") from None
    if adapts and BASE not in overrides:
        raise BadInput(f"{location} is a LoRA. Name its base model with --{BASE}.")
    if not adapts and BASE in overrides:
        raise BadInput(f"{location} is a whole model, and needs no base. Leave --{BASE} out.")
    # Settings must name photos, which only --score looks at.
    values = {"output_dir": "samples", "instance_data_dir": location, "instance_prompt": UNNAMED}
    values["pretrained_lora_name_or_path" if adapts else BASE] = location
    return LooseWeights(location, Settings(**values | overrides), overrides)


@dataclass(frozen=True)
class RunWeights(TrainedWeights):
    state: str

    def open(self, cache_dir: Path, scratch: Path) -> Opened:
        if self.state != "finished":
            newest = next(complete_manifests(storage.open_with_retries(self.location)), None)
            instead = "Its previews so far are in report.html."
            if newest:
                instead = f"Sample its newest checkpoint, {self.location.rstrip('/')}/{folder_of(newest.step)}"
            raise BadInput(f"The run in {self.location} is {self.state}, not finished. {instead}")
        return _open_export(self.location, self.settings, cache_dir)


class CheckpointWeights(TrainedWeights):
    def open(self, cache_dir: Path, scratch: Path) -> Opened:
        named = self.overrides.keys() & {BASE, "work_dir", *MODEL_CHOICES} - {"prediction_type"}
        chosen = self.settings.model_dump(include=named | set(export.BASE_MODEL), exclude_none=True)
        export.main([*(f"--{name}={value}" for name, value in chosen.items()), "--", self.location, str(scratch)])
        return _open_export(str(scratch), self.settings, cache_dir)


class LooseWeights(TrainedWeights):
    """An export or a download, which has no run's settings with it."""

    def open(self, cache_dir: Path, scratch: Path) -> Opened:
        model = open_model(self.settings, cache_dir)
        if model.lora is None:
            return model, None
        from ...models.weights import BaseWeights
        from ...train.export.lora import write_lora

        # Through our own reader, since the stock one takes fewer formats and overlooks PEFT's alpha.
        shapes = {name: info.shape for name, info in read_header(model.lora.file).tensors.items()}
        settings = self.settings.replace(rank=model.lora.rank, lora_alpha=model.lora.alpha, export_dtype="fp32")
        write_lora(settings, model, shapes, BaseWeights(model).tensor, scratch)
        return model, scratch / LORA_FILE


def _of_run(stored: dict[str, Any], location: str, overrides: dict[str, Any]) -> Settings:
    values = {name: value for name, value in stored.items() if name in Settings.model_fields}
    values.setdefault("fall_back_to_pipeline", True)  # as the runs did that stored no such setting
    values |= dict.fromkeys(OF_TRAINING_ONLY) | {"output_dir": location, "push_to_hub": False}
    values |= overrides
    if "instance_data_dir" in overrides:
        values |= OTHER_PHOTOS | {"instance_prompt": values["instance_prompt"] or UNNAMED, "reg_data_dir": None}
        values["with_prior_preservation"] &= bool(values["class_prompt"] and values["class_data_dir"])
    return Settings(**values)


def _open_export(location: str, settings: Settings, cache_dir: Path) -> Opened:
    if settings.method == "full":
        inside = dict.fromkeys(MODEL_CHOICES - {"prediction_type"})
        return open_model(settings.replace(pretrained_model_name_or_path=location, **inside), cache_dir), None
    file = storage.local_copy(location, cache_dir, lambda key: key == LORA_FILE) / LORA_FILE
    if not file.is_file():
        raise BadInput(f"{location} has lost its {LORA_FILE}. `dreamfleet export` makes one from a checkpoint.")
    try:
        return open_model(settings, cache_dir), file
    except BadInput as error:
        raise BadInput(
            f"The LoRA's base model cannot be opened: {error}\n"
            f"Run this where the training was started, or give --{BASE}."
        ) from None
