"""Pictures of the subject's class, made by the base model before it is trained, and kept for later runs."""

import hashlib
import io
import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image
from PIL.PngImagePlugin import PngInfo

from ..base.console import progress
from ..base.seeds import derive_seed
from ..base.storage import is_remote, open_store, open_with_retries
from ..base.threads import one_behind
from ..data import Photo, Subject, describe
from ..job import Job
from .runtime import Runtime
from .sampling import Sampler

log = logging.getLogger(__name__)

# A text chunk says how a picture was drawn. A file beside it would trip diffusers' scripts, which open all they find.
_KEYWORD = "dreamfleet"
_MARK = f"tEXt{_KEYWORD}\0".encode()
_FIRST_CHUNK = 33  # after PNG's signature and header


class _Origin(NamedTuple):
    prompt: str
    model: str
    fingerprint: str


def with_class_images(job: Job, runtime: Runtime, sampler: Sampler) -> tuple[Subject, ...]:
    """The subjects with as many class images as they should have, the same ones on every node. Collective."""
    folders: dict[str | None, tuple[Photo, ...]] = {}  # subjects of one class may share theirs
    for subject in job.subjects:
        if subject.class_dir and subject.class_dir not in folders:
            folders[subject.class_dir] = _completed(subject, job, runtime, sampler)
    return tuple(
        subject.model_copy(update={"class_photos": folders.get(subject.class_dir, subject.class_photos)})
        for subject in job.subjects
    )


def _completed(subject: Subject, job: Job, runtime: Runtime, sampler: Sampler) -> tuple[Photo, ...]:
    if subject.class_dir is None or subject.class_prompt is None:
        return ()
    # A node with a disk of its own may have lost some. They are made again, from the same seeds.
    everywhere = set.intersection(*runtime.world.gather({photo.digest for photo in subject.class_photos}))
    photos = [photo for photo in subject.class_photos if photo.digest in everywhere]
    if photos and runtime.world.is_leader:
        _warn_of_other_origins(photos, subject.class_prompt, subject.class_dir, job)
    if missing := job.settings.num_class_images - len(photos):
        taken = {photo.path.name for photo in photos}
        seeds = (derive_seed(job.settings.seed, "class image", subject.class_prompt, number) for number in count())
        fresh = list(islice((seed for seed in seeds if _name(seed) not in taken), missing))
        photos += _generate(subject.class_prompt, fresh, subject.class_dir, job, runtime, sampler)
    # In an order that a later attempt, which finds them all in the folder, arrives at too.
    return tuple(sorted(photos, key=lambda photo: _unmarked(photo)[0]))


def _generate(
    prompt: str, seeds: list[int], location: str, job: Job, runtime: Runtime, sampler: Sampler
) -> list[Photo]:
    folder = job.work_dir / "class-images" if is_remote(location) else Path(location).expanduser()
    store = open_with_retries(location, job.settings.upload_timeout, reached=True)
    origin = _Origin(prompt, job.model.source, job.model.fingerprint())

    def keep(done: int, pictures: dict[int, Image]) -> None:
        files = {_name(seeds[index]): _png(picture, origin) for index, picture in pictures.items()}
        for name, content in runtime.spread(files).items():
            open_store(str(folder)).write(name, content)
        if is_remote(location):
            for name, content in files.items():
                store.write(name, content)
        meter.advance(done)

    rounds = sampler.rounds([(prompt, seed) for seed in seeds])
    with progress("Class images", len(seeds), unit="image") as meter:
        if runtime.nodes == 1:
            one_behind(keep, rounds)
        else:  # spreading is then a collective, which must keep its place among the sampler's
            for made in rounds:
                keep(*made)
    runtime.world.barrier()
    return [describe(folder / _name(seed)) for seed in seeds]


def _warn_of_other_origins(photos: Sequence[Photo], prompt: str, location: str, job: Job) -> None:
    drawn = Counter(origin for photo in photos if (origin := _unmarked(photo)[1]))
    for origin, number in drawn.items():
        differences = [f'for the prompt "{origin.prompt}"'] if origin.prompt != prompt else []
        differences += [f"by another model ({origin.model})"] if origin.fingerprint != job.model.fingerprint() else []
        if differences:
            log.warning(
                "%d of the class images in %s were drawn %s. They are used as they are; for new ones, choose another "
                "--class_data_dir.",
                *(number, location, " and ".join(differences)),
            )


def _unmarked(photo: Photo) -> tuple[str, _Origin | None]:
    """The file's digest without our text chunk, which must have no part in the order of training; and that text."""
    with photo.path.open("rb") as file:
        head, length = file.read(_FIRST_CHUNK), int.from_bytes(file.read(4))
        if file.read(len(_MARK)) == _MARK:
            text, _checksum = file.read(length + 4 - len(_MARK)), file.read(4)
            with suppress(ValueError, TypeError):
                return hashlib.sha256(head + file.read()).hexdigest(), _Origin(*json.loads(text))
    return photo.digest, None


def _name(seed: int) -> str:
    return f"class-{seed:016x}.png"


def _png(picture: Image, origin: _Origin) -> bytes:
    content, info = io.BytesIO(), PngInfo()
    info.add_text(_KEYWORD, json.dumps(origin))
    picture.save(content, "PNG", compress_level=1, pnginfo=info)
    return content.getvalue()
