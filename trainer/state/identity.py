"""Whether two jobs are the same run: what must be equal, and what may change with a notice."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ..base.errors import BadInput
from ..config.groups.data import DataSettings
from ..config.groups.objective import ObjectiveSettings
from ..config.groups.training import TrainingSettings
from ..job import Job
from ..models import prediction
from .inputs import input_changes

# Between them these make the global batch, or the length of the run, which have notices of their own.
DERIVED = {"train_batch_size", "gradient_accumulation_steps", "global_batch_size", "num_train_epochs"}
INERT = {"lora_alpha", "lora_layers", "forget_photos", "skip_bad_photos"}
"""Of no effect on the weights, or held to their meaning by the identity, however they are spelled."""
OF_SPEED = {"sample_batch_size"}
"""The planner may change it from one attempt of a command to the next."""
RECIPE = [
    name
    for group in (TrainingSettings, ObjectiveSettings, DataSettings)
    for name in group.model_fields
    if name not in DERIVED | OF_SPEED and not name.endswith("_dir")
]


def identity_of(job: Job) -> dict[str, Any]:
    """What gives a checkpoint's tensors their meaning. All but the first two keys are names of settings."""
    settings = job.settings
    identity = {
        "family": job.model.family,
        "weights": job.model.fingerprint(),
        "method": settings.method,
        "train_text_encoder": settings.train_text_encoder,
    }
    if settings.method == "lora":
        layers = sorted({layer.strip() for layer in (settings.lora_layers or "").split(",")})
        identity |= {"rank": settings.rank, "lora_alpha": settings.lora_alpha or settings.rank}
        identity |= {"lora_layers": ",".join(layers)}
    return identity


def require_same_run(identity: Mapping[str, Any], settings: Mapping[str, Any], job: Job, url: str) -> None:
    """Refuse a job that cannot continue the one that stored `identity` and `settings` at `url`."""
    ours = identity_of(job)
    differing = [name for name in ours if name in identity and identity[name] != ours[name]]
    differences = [
        f"--{name} was {identity[name]} and is now {ours[name]}"
        for name in differing
        if name not in ("family", "weights")
    ]
    if {"family", "weights"} & set(differing):
        differences.insert(
            0,
            f"the base model (--pretrained_model_name_or_path) was {settings.get('pretrained_model_name_or_path')} "
            f"({identity['family']}), and {job.model.source} ({ours['family']}) has other weights",
        )
    if differences:
        raise BadInput(
            f"{url} belongs to another job: {'; '.join(differences)}. Restore that, or choose another --output_dir."
        )


def photos_digest(job: Job) -> str:
    content: list[Any] = [
        sorted((photo.digest, photo.caption or "", *(each.digest for each in photo.references)) for photo in photos)
        for photos in (subject.photos for subject in job.subjects)
    ]
    if job.settings.train_data_dir:  # its folders' names are settings too
        content += [(subject.prompt, subject.repeats) for subject in job.subjects]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def recipe_changes(settings: Mapping[str, Any], job: Job) -> dict[str, str]:
    """By name, a sentence on each setting that bears on the trained weights and is no longer as in `settings`."""
    ours = job.settings.model_dump(mode="json")
    settings = {"smaller_resolutions": [], "assistant_lora_name_or_path": None, **settings}  # which older runs lack
    changes = {
        name: f"--{name} was {settings[name]!r} and is now {ours[name]!r}"
        for name in RECIPE
        if name in settings and _placeless(settings[name]) != _placeless(ours[name])
    }
    if was := prediction.formerly(settings, job.model):
        changes["prediction_type"] = (
            f"it was trained for {was}, and the header of {job.model.source}, which is read now, says "
            f"{prediction.of(job.model.config('scheduler'))} (--prediction_type {was} keeps the run as it was)"
        )
    return changes


def require_same_result(
    settings: Mapping[str, Any], photos: str | None, inputs: Mapping[str, str], job: Job, url: str, step: int
) -> None:
    """With no step left to take, refuse a job that asks for other weights than those that `settings` have made."""
    ours = job.settings.model_dump(mode="json")
    differences = [text for name, text in recipe_changes(settings, job).items() if name not in INERT] + [
        f"--{name} was {settings[name]!r} and is now {ours[name]!r}"
        for name in (*_of_the_batch(settings, job), "pretrained_lora_name_or_path")
        if settings.get(name, ours[name]) != ours[name]
    ]
    differences += input_changes(inputs, job)
    if photos and photos != photos_digest(job):
        differences.insert(0, "it was trained on other photos or captions")
    if differences:
        raise BadInput(
            f"{url} has taken all of its {step} steps, so nothing would be trained, yet {'; '.join(differences)}. "
            f"Choose another --output_dir to train anew, or a --max_train_steps above {step} to go on from these "
            "weights. `dreamfleet export` writes out those of an earlier checkpoint."
        )


def _of_the_batch(stored: Mapping[str, Any], job: Job) -> tuple[str, ...]:
    """The settings to compare. The passes of a --global_batch_size may have been the planner's choice."""
    if stored.get("global_batch_size") == job.global_batch_size:
        return ()
    if job.settings.global_batch_size:
        return ("global_batch_size",)
    return "train_batch_size", "gradient_accumulation_steps"


def _placeless(value: Any) -> Any:
    """Subjects, less their folders: photos may move, and their digest tells whether they are the same."""
    if isinstance(value, list):
        return list(map(_placeless, value))
    if isinstance(value, dict):
        return {key: each for key, each in value.items() if not key.endswith("_dir") and each is not None}
    return value
