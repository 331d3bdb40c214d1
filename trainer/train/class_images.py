"""Pictures of the subject's class, made by the base model before it is trained, and kept for later runs."""

import io
from itertools import count, islice
from pathlib import Path

from PIL.Image import Image

from ..base.console import progress
from ..base.seeds import derive_seed
from ..base.storage import is_remote, open_store, open_with_retries
from ..data import Photo, Subject, describe
from ..job import Job
from .runtime import Runtime
from .sampling import Sampler


def with_class_images(job: Job, runtime: Runtime, sampler: Sampler) -> tuple[Subject, ...]:
    """The subjects with as many class images as they should have, the same ones on every node. Collective."""
    folders: dict[str | None, tuple[Photo, ...]] = {}  # subjects of one class may share theirs
    for subject in job.subjects:
        if subject.class_dir not in folders:
            folders[subject.class_dir] = _completed(subject, job, runtime, sampler)
    return tuple(subject.model_copy(update={"class_photos": folders[subject.class_dir]}) for subject in job.subjects)


def _completed(subject: Subject, job: Job, runtime: Runtime, sampler: Sampler) -> tuple[Photo, ...]:
    if subject.class_dir is None or subject.class_prompt is None:
        return ()
    # A node with a disk of its own may have lost some. They are made again, from the same seeds.
    everywhere = set.intersection(*runtime.world.gather({photo.digest for photo in subject.class_photos}))
    photos = [photo for photo in subject.class_photos if photo.digest in everywhere]
    if missing := job.settings.num_class_images - len(photos):
        taken = {photo.path.name for photo in photos}
        seeds = (derive_seed(job.settings.seed, "class image", subject.class_prompt, number) for number in count())
        fresh = list(islice((seed for seed in seeds if _name(seed) not in taken), missing))
        photos += _generate(subject.class_prompt, fresh, subject.class_dir, job, runtime, sampler)
    # In an order that a later attempt, which finds them all in the folder, arrives at too.
    return tuple(sorted(photos, key=lambda photo: photo.digest))


def _generate(
    prompt: str, seeds: list[int], location: str, job: Job, runtime: Runtime, sampler: Sampler
) -> list[Photo]:
    folder = job.work_dir / "class-images" if is_remote(location) else Path(location)
    store = open_with_retries(location, job.settings.upload_timeout, reached=True)
    with progress("Class images", len(seeds), unit="image") as meter:
        for done, pictures in sampler.rounds([(prompt, seed) for seed in seeds]):
            files = {_name(seeds[index]): _png(picture) for index, picture in pictures.items()}
            for name, content in runtime.spread(files).items():
                open_store(str(folder)).write(name, content)
            if is_remote(location):
                for name, content in files.items():
                    store.write(name, content)
            meter.advance(done)
    runtime.world.barrier()
    return [describe(folder / _name(seed)) for seed in seeds]


def _name(seed: int) -> str:
    return f"class-{seed:016x}.png"


def _png(picture: Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=1)
    return content.getvalue()
