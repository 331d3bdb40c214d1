"""Digests of what a run learns from besides its photos. They are stored, so what goes into one must not change."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping

from ..data import Photo
from ..job import Job

_DRAWN = re.compile(r"class-[0-9a-f]{16}\.png")
_NAMES = {
    "masks": "the masks (--masked_loss, --mask_data_dir)",
    "regularisation": "the class images or their prompts in --reg_data_dir",
    "class_images": "the class images or their captions in --class_data_dir",
    "lora": "the weights of --pretrained_lora_name_or_path",
    "assistant": "the weights of --assistant_lora_name_or_path",
}


def input_digests(job: Job) -> dict[str, str]:
    subjects, lora = job.subjects, ""
    if job.model.lora:
        with job.model.lora.file.open("rb") as file:
            lora = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "masks": _digest((photo.digest, photo.mask_digest) for each in subjects for photo in each.photos if photo.mask),
        "regularisation": _digest(
            (photo.digest, photo.caption) for each in subjects if not each.class_dir for photo in each.class_photos
        ),
        "class_images": _digest((photo.digest, photo.caption) for photo in _in_class_dirs(job) if not _is_drawn(photo)),
        "lora": lora,
        **({"assistant": job.assistant_digest} if job.assistant_digest else {}),
    }


def input_changes(stored: Mapping[str, str], job: Job) -> list[str]:
    """A sentence on each input that `stored` has a digest of, and that is no longer the same."""
    ours = input_digests(job)
    # Another run may have drawn more into the folder, and those push the user's own out of --num_class_images.
    if any(map(_is_drawn, _in_class_dirs(job))):
        del ours["class_images"]
    return [f"{_NAMES[name]} have changed" for name, digest in ours.items() if stored.get(name, digest) != digest]


def _in_class_dirs(job: Job) -> list[Photo]:
    return [photo for subject in job.subjects if subject.class_dir for photo in subject.class_photos]


def _is_drawn(photo: Photo) -> bool:
    return _DRAWN.fullmatch(photo.path.name) is not None


def _digest(rows: Iterable[tuple[str, str | None]]) -> str:
    return hashlib.sha256("".join(sorted(map(json.dumps, rows))).encode()).hexdigest()
