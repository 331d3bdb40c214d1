"""From the settings to checked subjects. Every bad file is named at once, so that one round of fixes is enough."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.errors import BadInput
from ..config import Settings
from ..config.groups.data import SubjectSettings
from .archives import is_archive
from .captions import tidy
from .classes import check_classes, class_photos, regularisation
from .dataset import MAX_PASS, showings
from .folders import Listing
from .forgetting import photo_cache
from .kohya import numbered_folders, warn_of_numbered_folders
from .masks import find_masks
from .references import with_references
from .subjects import Photo, Subject
from .summary import count, some, summarise, warn_of_skipped
from .survey import Survey, place
from .triggers import is_changed_by_prefix, with_trigger

log = logging.getLogger(__name__)


def gather_photos(settings: Settings, cache_dir: Path) -> tuple[Subject, ...]:
    """Without masks, references and held-out photos, which may be gone, or may lie among the photos."""
    apart = [settings.mask_data_dir, settings.validation_data_dir, *settings.reference_data_dir]
    bare = settings.replace(masked_loss=False, mask_data_dir=None, validation_data_dir=None, reference_data_dir=())
    return gather_subjects(bare, cache_dir, apart=apart)


def gather_subjects(
    settings: Settings, cache_dir: Path, multiple: int = 1, apart: Sequence[str | None] = ()
) -> tuple[Subject, ...]:
    """`multiple` is what the model rounds the sides of buckets to. Nothing in the folders `apart` is a photo."""
    for side in settings.smaller_resolutions:
        if side % multiple:
            fitting = max(1, round(side / multiple)) * multiple
            raise BadInput(f"This model needs each --resolution to divide by {multiple}. Try {fitting}, not {side}.")
    _require_apart_from_drawn_pictures(settings)
    check_classes(settings.each_subject(), settings)
    survey = Survey(settings, photo_cache(settings, cache_dir), apart)
    try:
        sources = _sources(survey)
        found = [_subject(given, listing, survey, multiple, settings.caption_column) for given, listing in sources]
        classes = _classes([given for given, _ in sources], survey)
        held_out = _held_out([given for given, _ in sources], found, survey, multiple)
        found[0] = found[0].model_copy(update={"held_out": held_out})
        survey.require_no_problems()
    except BadInput as error:
        raise BadInput(survey.named(str(error))) from None
    subjects = tuple(subject.model_copy(update=fields) for subject, fields in zip(found, classes, strict=True))
    if sum(len(subject.photos) * times for subject, times in zip(subjects, showings(subjects), strict=True)) > MAX_PASS:
        most = max(sources, key=lambda source: source[0].repeats)[0]
        raise BadInput(f"{most.repeats:,} repeats of {most.instance_data_dir} make a pass of over {MAX_PASS:,} photos.")
    for subject, (given, listing) in zip(subjects, sources, strict=True):
        summarise(subject, given.instance_data_dir, listing, settings)
    if settings.caption_extension and not survey.has_read_caption_files:
        log.warning("--caption_extension %s finds no caption files.", settings.caption_extension)
    return subjects


def _require_apart_from_drawn_pictures(settings: Settings) -> None:
    subjects, output = settings.each_subject(), place(settings.output_dir)
    drawn_in = [re.escape(place(f"{output}/samples")) + r"(/step-\d+)?"] if settings.validation_prompt else []
    drawn_in += [re.escape(place(f"{output}/pictures"))] if settings.export_prompt else []
    classes = [settings.reg_data_dir, *(given.class_data_dir for given in subjects)]
    folders = {
        "photo": [given.instance_data_dir for given in subjects],
        "held-out": [settings.validation_data_dir] if settings.validation_data_dir else [],
        "reference": settings.reference_data_dir,
        "class": list(filter(None, classes)) if settings.with_prior_preservation else [],
    }
    for kind, locations in folders.items():
        for where in map(place, locations):
            if where == output and (drawn_in or kind == "photo"):
                raise BadInput(
                    f"--output_dir is the {kind} folder, where previews would pass for photos. Choose another."
                )
            if any(re.fullmatch(pattern, where) for pattern in drawn_in):
                raise BadInput(
                    f"The {kind} folder {where} is where the run puts the pictures that it draws, which would pass "
                    "for photos. Move the folder, or choose another --output_dir."
                )


def _sources(survey: Survey) -> list[tuple[SubjectSettings, Listing]]:
    settings = survey.settings
    wanted = settings.each_subject()
    if settings.train_data_dir:
        return _numbered_sources(wanted[0], survey)
    if settings.dataset_name:
        return [(wanted[0], survey.listing(survey.open_dataset()))]
    sources = [(given, survey.listing(survey.open(given.instance_data_dir, "--instance_data_dir"))) for given in wanted]
    if settings.instance_data_dir:
        warn_of_numbered_folders(sources[0][1])
    return sources


def _numbered_sources(shared: SubjectSettings, survey: Survey) -> list[tuple[SubjectSettings, Listing]]:
    location = shared.instance_data_dir
    if not (folders := numbered_folders(survey.open(location, "--train_data_dir"))):
        raise BadInput(
            f'--train_data_dir {location} holds no folder with a name such as "10_sks dog". Give the folder that holds '
            "those, or give a folder of photos as --instance_data_dir."
        )
    if shared.instance_prompt and all(folder.prompt for folder in folders):
        log.warning("--instance_prompt is not used, since the folders of --train_data_dir name their own prompts.")
    sources = []
    for path, repeats, prompt in folders:
        own = {"instance_data_dir": survey.named(str(path)), "instance_prompt": prompt or shared.instance_prompt}
        listing = replace(survey.listing(path), subfolder=path.name)
        sources.append((shared.model_copy(update=own | {"repeats": repeats}), listing))
    return sources


def _subject(given: SubjectSettings, listing: Listing, survey: Survey, multiple: int, column: str | None) -> Subject:
    settings, location = survey.settings, given.instance_data_dir
    if not listing.pictures:
        others = [f"{path.name} ({why})" for path, why in list(listing.skipped.items())[:3]]
        seen = f" It holds {', '.join(others)}." if others else ""
        raise BadInput(f"There are no photos in {location}.{seen} Put JPEG or PNG files there.")
    facts = survey.inspect(listing.pictures, listing.root)
    uncaptioned = settings.dataset_name and not settings.caption_column  # as in diffusers' scripts
    captions = {} if uncaptioned else survey.captions(listing, column)
    prompt = tidy(given.instance_prompt or "")
    if not prompt and captions is not None and (bare := [path for path in facts if path not in captions]):
        survey.problems.append(
            f"--instance_prompt is missing, and there is no caption for {count(len(bare), 'photo')} in "
            f'{location}: {some(bare, listing.root)}. Give a prompt such as "a photo of sks dog".'
        )
    texts = ((captions or {}).get(path, prompt) for path in facts)
    if settings.caption_prefix and not any(is_changed_by_prefix(text, prompt, settings) for text in texts):
        log.warning("--caption_prefix has no effect on %s, where every photo's prompt has its words.", location)
    captions = {path: with_trigger(caption, prompt, settings) for path, caption in (captions or {}).items()}
    masks = find_masks(given.mask_data_dir, listing, facts, survey, multiple)
    photos = [facts[path].photo(path, captions.get(path), mask) for path, mask in masks.items()]
    paired = with_references(photos, listing, survey)
    if not paired and settings.skip_bad_photos:
        survey.problems.append(f"None of the photos in {location} can be used.")
    return Subject(
        prompt=prompt and with_trigger(prompt, prompt, settings),
        photos=paired,
        weight=given.weight,
        repeats=given.repeats,
    )


def _held_out(given: list[SubjectSettings], trained: list[Subject], survey: Survey, multiple: int) -> tuple[Photo, ...]:
    """Read as the training photos are, with captions, masks and references."""
    settings = survey.settings
    if not (location := settings.validation_data_dir):
        return ()
    prompts = {each.instance_prompt for each in given}
    prompt = prompts.pop() if len(prompts) == 1 else settings.instance_prompt
    listing = survey.listing(survey.open(location, "--validation_data_dir"))
    listing.subfolder = Path(location).name.partition(".")[0] if is_archive(location) else Path(place(location)).name
    own = SubjectSettings(instance_data_dir=location, instance_prompt=prompt, mask_data_dir=settings.mask_data_dir)
    held = _subject(own, listing, survey, multiple, settings.caption_column if listing.metadata else None)
    seen = {photo.digest for subject in trained for photo in subject.photos}
    if copies := [photo.path for photo in held.photos if photo.digest in seen]:
        survey.problems.append(
            f"--validation_data_dir {location} has {count(len(copies), 'photo')} that the run also trains on: "
            f"{some(copies, listing.root)}. Keep each in one folder only."
        )
    else:
        _require_own_partners(held, trained, listing, survey)
    captioned = sum(bool(photo.caption) for photo in held.photos)
    log.info("Held out: %s in %s (%d with captions).", count(len(held.photos), "photo"), location, captioned)
    warn_of_skipped(listing)
    return tuple(photo.model_copy(update={"caption": photo.caption or held.prompt}) for photo in held.photos)


def _require_own_partners(held: Subject, trained: list[Subject], listing: Listing, survey: Survey) -> None:
    """Masks and references go by name, and two folders of photos may both count from 1."""

    def partners(photo: Photo) -> list[Path]:
        return list(filter(None, [photo.mask, *(reference.path for reference in photo.references)]))

    owners = {path: photo for subject in trained for photo in subject.photos for path in partners(photo)}
    survey.problems += [
        f"{path} would serve both {photo.path} and {owners[path].path}. Rename the held-out photo, or put its own in a "
        f"folder {listing.subfolder} in {path.parent}."
        for photo in held.photos
        for path in partners(photo)
        if path in owners
    ]


def _classes(subjects: list[SubjectSettings], survey: Survey) -> list[dict[str, Any]]:
    """For each subject, the fields that describe its class."""
    settings = survey.settings
    prompts = [tidy(given.class_prompt or "") or None for given in subjects]
    if not settings.with_prior_preservation:
        return [{"class_prompt": prompt} for prompt in prompts]
    if settings.reg_data_dir:
        named, photos = regularisation(settings.reg_data_dir, survey)
        return [{"class_prompt": prompt or named or None, "class_photos": photos} for prompt in prompts]
    locations = [str(given.class_data_dir) for given in subjects]
    found = {location: class_photos(location, survey) for location in dict.fromkeys(locations)}
    return [
        {"class_prompt": prompt, "class_dir": location, "class_photos": found[location]}
        for prompt, location in zip(prompts, locations, strict=True)
    ]
