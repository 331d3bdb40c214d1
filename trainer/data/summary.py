"""What the user is told about their photos before training begins."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..config import Settings
from .folders import Listing
from .subjects import Photo, Subject
from .triggers import untrained_words
from .views import buckets, nearest

log = logging.getLogger(__name__)

_NAMED = 5


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(paths: Sequence[Path], root: Path) -> str:
    names = ", ".join(str(path.relative_to(root)) for path in paths[:_NAMED])
    return names if len(paths) <= _NAMED else f"{names} and {len(paths) - _NAMED:,} more"


def summarise(subject: Subject, location: str, listing: Listing, settings: Settings) -> None:
    photos, root = subject.photos, listing.root
    bare = [photo.path for photo in photos if not photo.caption]
    masked = sum(photo.mask is not None for photo in photos)
    details = [f"{len(photos) - len(bare):,} with captions"] if len(bare) < len(photos) else []
    details += [f'{len(bare):,} with the prompt "{subject.prompt}"'] if bare else []
    details += [f"{masked:,} with masks"] if masked else []
    details += [f"each with {count(len(folders), 'reference')}"] if (folders := settings.reference_data_dir) else []
    details += [count(subject.repeats, "repeat")] if subject.repeats > 1 else []
    log.info("Photos: %s in %s (%s).", f"{len(photos):,}", location, ", ".join(details))
    if 0 < len(bare) < len(photos):
        log.info("No caption, so the instance prompt is used: %s.", some(bare, root))
    if 0 < masked < len(photos):
        log.info("No mask, so the whole photo counts: %s.", some([p.path for p in photos if not p.mask], root))
    if subject.class_dir:
        have, want = len(subject.class_photos), settings.num_class_images
        log.info("Class images: %d in %s, and %d to generate.", have, subject.class_dir, want - have)

    if words := untrained_words(subject):
        log.warning(
            'No caption in %s has "%s", so the prompt "%s" is never trained. To begin every caption with it, add '
            '--caption_prefix "[trigger],".',
            *(location, " ".join(words), subject.prompt),
        )
    warn_of_skipped(listing)
    if small := [photo.path for photo in photos if _is_small(photo, settings)]:
        log.warning("Too small for the training resolution, and so scaled up: %s.", some(small, root))
    copies = Counter(photo.digest for photo in photos)
    if repeated := [photo.path for photo in photos if copies[photo.digest] > 1]:
        log.warning("Copies of one another, and each is trained on: %s.", some(repeated, root))


def warn_of_skipped(listing: Listing) -> None:
    reasons = defaultdict(list)
    for path, reason in listing.skipped.items():
        reasons[reason].append(path)
    for reason, paths in reasons.items():
        log.warning("Skipped %s (%s).", some(paths, listing.root), reason)


def _is_small(photo: Photo, settings: Settings) -> bool:
    width, height = nearest(photo, buckets(settings, multiple=1))
    return photo.width < width or photo.height < height
