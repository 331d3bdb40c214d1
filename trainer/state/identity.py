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

# Between them these make the global batch, or the length of the run, which have notices of their own.
DERIVED = {"train_batch_size", "gradient_accumulation_steps", "global_batch_size", "num_train_epochs"}
RECIPE = [
    name
    for group in (TrainingSettings, ObjectiveSettings, DataSettings)
    for name in group.model_fields
    if name not in DERIVED and not name.endswith("_dir")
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
    content = [sorted((photo.digest, photo.caption or "") for photo in subject.photos) for subject in job.subjects]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def recipe_changes(settings: Mapping[str, Any], job: Job) -> dict[str, str]:
    """By name, a sentence on each setting that bears on the trained weights and is no longer as in `settings`."""
    ours = job.settings.model_dump(mode="json")
    return {
        name: f"--{name} was {settings[name]!r} and is now {ours[name]!r}"
        for name in RECIPE
        if name in settings and settings[name] != ours[name]
    }
