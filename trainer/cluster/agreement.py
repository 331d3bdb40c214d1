"""What all nodes must have in common before they train. A difference would hang a collective or spoil the model."""

import contextlib
import hashlib
import importlib.metadata
import time
from typing import Any

from ..base.errors import BadInput, Failure
from ..base.storage import Store, open_store, open_with_retries
from ..config.groups.cluster import ClusterSettings
from ..data import Subject
from ..job import Job
from ..state.claim import probe_key
from .rendezvous import Rendezvous

LIBRARIES = ("torch", "deepspeed", "diffusers", "transformers")
# A node may keep these anywhere. What they hold is compared instead.
LOCATIONS = {
    "pretrained_model_name_or_path",
    "instance_data_dir",
    "train_data_dir",
    "reg_data_dir",
    "mask_data_dir",
    "reference_data_dir",
    "validation_image",
    "validation_data_dir",
    "subjects",
    "output_dir",
    "work_dir",
}
PROBE_SECONDS = 10


def facts_of(job: Job) -> dict[str, Any]:
    settings = job.settings.model_dump(mode="json", exclude=LOCATIONS | set(ClusterSettings.model_fields))
    return {
        **{f"--{name}": value for name, value in settings.items()},
        **{f"planned {name}": value for name, value in job.layout.model_dump().items()},
        **{library: _version(library) for library in LIBRARIES},
        "base model": job.model.fingerprint(),
        "assistant LoRA": job.assistant_digest,
        "photos": [_summary(subject) for subject in job.subjects],
    }


def check_shared_output(rendezvous: Rendezvous, location: str) -> None:
    """Each node saves its own shards, so a checkpoint is whole only if all write to one place. Collective."""
    if rendezvous.placement.nodes == 1:
        return
    store, key = open_with_retries(location), probe_key()
    try:
        if rendezvous.is_leader:
            rendezvous.run_interruptibly(lambda: store.write(key, b""))
        key, leaders = rendezvous.agree(note=(key, location))
        if not rendezvous.run_interruptibly(lambda: _appears(store, key)):
            raise BadInput(
                f"{location} here is not the same place as {leaders} on node 0. "
                "Set --output_dir to a folder on a shared file system, or to an s3:// URL."
            )
        rendezvous.agree()
    finally:
        if rendezvous.is_leader:
            with contextlib.suppress(Failure):
                rendezvous.run_to_completion(lambda: open_store(location).delete([key]))


def _appears(store: Store, key: str) -> bool:
    deadline = time.monotonic() + PROBE_SECONDS
    while key not in store.list(key):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def _summary(subject: Subject) -> str:
    """Class images that we draw are left out: a node that lacks some makes them again."""
    content = (
        [(photo.digest, photo.caption, photo.mask_digest) for photo in (*subject.photos, *subject.held_out)],
        [reference.digest for photo in subject.photos for reference in photo.references],
        [] if subject.class_dir else [(photo.digest, photo.caption) for photo in subject.class_photos],
        (subject.prompt, subject.class_prompt, subject.weight, subject.repeats),
    )
    return (
        f"{len(subject.photos)} photos, {hashlib.sha256(ascii(content).encode()).hexdigest()[:12]} with their captions"
    )


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
