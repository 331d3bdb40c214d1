"""The class images that exist before a run: in --class_data_dir, or in kohya's --reg_data_dir."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

from ..base import storage
from ..base.errors import BadInput
from ..base.storage.scratch import can_write
from ..config import Settings
from ..config.groups.data import SubjectSettings
from .archives import is_archive
from .captions import tidy
from .dataset import MAX_PASS
from .folders import Listing
from .kohya import Numbered, numbered_folders
from .subjects import Photo
from .summary import count, some, warn_of_skipped
from .survey import Survey, place
from .triggers import has_placeholder

log = logging.getLogger(__name__)

_NO_TRIGGER = "has [trigger], but class images must not name the subject. Write its class there, such as dog."


def check_classes(subjects: Sequence[SubjectSettings], settings: Settings) -> None:
    if any(has_placeholder(subject.class_prompt) for subject in subjects):
        raise BadInput(f"--class_prompt {_NO_TRIGGER}")
    if not settings.with_prior_preservation:
        # Previews use a class prompt in any case, to show whether the subject takes over its class.
        if any(each.class_data_dir or (each.class_prompt and not settings.validation_prompt) for each in subjects):
            log.warning("--class_prompt and --class_data_dir are not used without --with_prior_preservation.")
        if settings.reg_data_dir:
            log.warning("--reg_data_dir is not used, since --with_prior_preservation is turned off.")
        return
    photos = {place(subject.instance_data_dir) for subject in subjects}
    prompts: dict[str, str | None] = {}
    for subject in subjects:
        if settings.reg_data_dir and subject.class_data_dir:
            raise BadInput("--reg_data_dir and --class_data_dir each say where the class images are. Keep one.")
        where = place(settings.reg_data_dir or subject.class_data_dir or "")
        if where in photos:
            raise BadInput(f"{where} is given both for photos and for class images. Give each its own folder.")
        if subject.class_data_dir and prompts.setdefault(where, subject.class_prompt) != subject.class_prompt:
            raise BadInput(f"Two class prompts share {where}. Give each class its own class_data_dir.")


def class_photos(location: str, survey: Survey) -> tuple[Photo, ...]:
    settings = survey.settings
    folder, wanted = Path(place(location)), settings.num_class_images
    is_local = not storage.is_remote(location)
    is_new = is_local and not os.access(folder, os.F_OK) and not is_archive(location)
    listing = Listing(folder) if is_new else survey.listing(survey.open(location, "--class_data_dir"))
    facts = survey.inspect(listing.pictures[: None if settings.skip_bad_photos else wanted], listing.root)
    have = len(facts if settings.skip_bad_photos else listing.pictures)
    if have < wanted and (is_archive(location) or (is_local and not can_write(folder))):
        survey.problems.append(
            f"--class_data_dir {location} has {have} of {wanted} images, and cannot be written "
            "to. Choose a writable folder, or lower --num_class_images."
        )
    captions = (survey.captions(listing) or {}) if settings.class_captions else {}
    if not settings.class_captions and (listing.captions or listing.metadata):
        log.warning("The captions in %s are not used. --class_captions shows each class image with its own.", location)
    return _without_trigger([facts[path].photo(path, captions.get(path)) for path in list(facts)[:wanted]], survey)


def regularisation(location: str, survey: Survey) -> tuple[str, tuple[Photo, ...]]:
    """The first folder's prompt, and all the images: each with a caption, and as often as its folder's name says."""
    root, given = survey.open(location, "--reg_data_dir"), tidy(survey.settings.class_prompt or "")
    folders = numbered_folders(root) or [Numbered(root, 1, "")]
    common = math.gcd(*(folder.repeats for folder in folders))
    photos: list[Photo] = []
    for folder in folders:
        listing, prompt = survey.listing(folder.path), folder.prompt or given
        facts, captions = survey.inspect(listing.pictures, folder.path), survey.captions(listing)
        if not prompt and captions is not None and (bare := [path for path in facts if path not in captions]):
            survey.problems.append(
                f"There is no caption for {count(len(bare), 'class image')} in {location}: {some(bare, root)}. "
                'Give --class_prompt, or put them in a folder with a name such as "1_dog".'
            )
        found = _without_trigger(
            [facts[path].photo(path, (captions or {}).get(path, prompt)) for path in facts], survey
        )
        if len(found) * folder.repeats // common > MAX_PASS:
            raise BadInput(f"{folder.path} repeats to more than {MAX_PASS:,} images. Does its name begin with a date?")
        photos += found * (folder.repeats // common)
        warn_of_skipped(listing)
    if not photos and not survey.problems:
        raise BadInput(f"There are no class images in {location}. To have them generated, use --class_data_dir.")
    log.info("Class images: %d in %s.", len(set(photos)), location)
    return folders[0].prompt or given, tuple(photos)


def _without_trigger(photos: list[Photo], survey: Survey) -> tuple[Photo, ...]:
    for photo in photos:
        if has_placeholder(photo.caption):
            survey.reject(f"The caption of {photo.path} {_NO_TRIGGER}")
    return tuple(photo for photo in photos if not has_placeholder(photo.caption))
