"""From the settings to checked subjects. Every bad file is named at once, so that one round of fixes is enough."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ..base import storage
from ..base.errors import BadInput
from ..base.storage.scratch import can_write
from ..config import Settings
from ..config.groups.data import SubjectSettings
from ..config.spelling import suggest
from .captions import read_captions, tidy
from .datasets import dataset_folder
from .folders import Listing, is_litter, list_folder
from .inspection import Facts, inspect_all
from .subjects import Photo, Subject
from .summary import count, some, summarise

log = logging.getLogger(__name__)

_SHOWN = 200


def gather_subjects(settings: Settings, cache_dir: Path) -> tuple[Subject, ...]:
    wanted = settings.each_subject()
    _check_classes(wanted, settings)
    survey = _Survey(settings, cache_dir)
    found = [survey.subject(subject) for subject in wanted]
    if problems := list(dict.fromkeys(survey.problems)):
        if len(problems) == 1:
            raise BadInput(problems[0])
        more = [f"and {len(problems) - _SHOWN:,} more."] if len(problems) > _SHOWN else []
        raise BadInput("\n  ".join([f"{len(problems):,} problems with the photos:", *problems[:_SHOWN], *more]))
    for given, (subject, listing) in zip(wanted, found, strict=True):
        summarise(subject, given.instance_data_dir, listing, settings)
    return tuple(subject for subject, _ in found)


def _check_classes(subjects: Sequence[SubjectSettings], settings: Settings) -> None:
    if not settings.with_prior_preservation:
        # Previews use a class prompt in any case, to show whether the subject takes over its class.
        if any(each.class_data_dir or (each.class_prompt and not settings.validation_prompt) for each in subjects):
            log.warning("--class_prompt and --class_data_dir are not used without --with_prior_preservation.")
        return
    photos = {_place(subject.instance_data_dir) for subject in subjects}
    prompts: dict[str, str | None] = {}
    for subject in subjects:
        place = _place(subject.class_data_dir or "")
        if place in photos:
            raise BadInput(f"{place} is given both for photos and for class images. Give each its own folder.")
        if prompts.setdefault(place, subject.class_prompt) != subject.class_prompt:
            raise BadInput(f"Two class prompts share {place}. Give each class its own class_data_dir.")


def _place(location: str) -> str:
    """One spelling for each location."""
    return location.rstrip("/") if storage.is_remote(location) else str(Path(location).expanduser().resolve())


class _Survey:
    def __init__(self, settings: Settings, cache_dir: Path) -> None:
        self.settings = settings
        self.cache_dir = cache_dir
        self.problems: list[str] = []
        # Any of these may lie inside the photo folder, and previews or class images must never pass for photos.
        own = [settings.output_dir, settings.work_dir, str(cache_dir)]
        for subject in settings.each_subject():
            own += [subject.instance_data_dir, subject.class_data_dir, subject.mask_data_dir]
        self.places = {_place(location) for location in own if location}

    def subject(self, given: SubjectSettings) -> tuple[Subject, Listing]:
        settings = self.settings
        location = str(dataset_folder(settings, self.cache_dir)) if settings.dataset_name else given.instance_data_dir
        listing = self._list(location, "--instance_data_dir")
        if _place(given.instance_data_dir) == _place(settings.output_dir):
            raise BadInput("--output_dir is the photo folder, where previews would pass for photos. Choose another.")
        if not listing.pictures:
            others = [f"{path.name} ({why})" for path, why in list(listing.skipped.items())[:3]]
            seen = f" It holds {', '.join(others)}." if others else ""
            raise BadInput(f"There are no photos in {given.instance_data_dir}.{seen} Put JPEG or PNG files there.")
        facts = self._inspect(listing.pictures, listing.root)
        uncaptioned = settings.dataset_name and not settings.caption_column  # as in diffusers' scripts
        captions, problems = ({}, []) if uncaptioned else read_captions(listing, settings.caption_column)
        self.problems += problems
        prompt = tidy(given.instance_prompt or "")
        if not prompt and not problems and (bare := [path for path in listing.pictures if path not in captions]):
            self.problems.append(
                f"--instance_prompt is missing, and there is no caption for {count(len(bare), 'photo')} in "
                f'{given.instance_data_dir}: {some(bare, listing.root)}. Give a prompt such as "a photo of sks dog".'
            )
        masks = self._masks(given, listing, facts)
        photos = tuple(facts[path].photo(path, captions.get(path), masks.get(path)) for path in facts)
        class_dir = given.class_data_dir if settings.with_prior_preservation else None
        subject = Subject(
            prompt=prompt,
            photos=photos,
            weight=given.weight,
            class_prompt=tidy(given.class_prompt or "") or None,
            class_dir=class_dir,
            class_photos=self._class_photos(class_dir) if class_dir else (),
        )
        return subject, listing

    def _class_photos(self, location: str) -> tuple[Photo, ...]:
        folder, wanted = Path(_place(location)), self.settings.num_class_images
        is_local = not storage.is_remote(location)
        is_new = is_local and not os.access(folder, os.F_OK)
        listing = Listing(folder) if is_new else self._list(location, "--class_data_dir")
        if is_local and len(listing.pictures) < wanted and not can_write(folder):
            self.problems.append(
                f"--class_data_dir {location} has {len(listing.pictures)} of {wanted} images, and cannot be written "
                "to. Choose a writable folder, or lower --num_class_images."
            )
        facts = self._inspect(listing.pictures[:wanted], listing.root)
        return tuple(found.photo(path) for path, found in facts.items())

    def _masks(self, given: SubjectSettings, listing: Listing, photos: dict[Path, Facts]) -> dict[Path, Photo]:
        if not self.settings.masked_loss and not given.mask_data_dir:
            listing.skipped |= dict.fromkeys(listing.masks.values(), "a mask, but --masked_loss is off")
            return {}
        named = dict(listing.masks)
        if given.mask_data_dir:
            folder = self._list(given.mask_data_dir, "--mask_data_dir")
            named |= {folder.names(path)[1]: path for path in folder.pictures} | folder.masks
        masks = {path: named[name] for path in photos for name in reversed(listing.names(path)) if name in named}
        facts = self._inspect(list(dict.fromkeys(masks.values())), listing.root / "masks")
        for path, mask in masks.items():
            if mask in facts and abs(_shape(facts[mask]) / _shape(photos[path]) - 1) > 0.02:
                sizes = [f"{found.width}x{found.height}" for found in (facts[mask], photos[path])]
                self.problems.append(f"{mask} is {sizes[0]}, but its photo is {sizes[1]}. Give them one shape.")
        masks = {path: path for path, found in photos.items() if found.transparent} | masks
        if photos and not masks:
            self.problems.append(
                f"No photo in {given.instance_data_dir} has a mask. For dog.jpg, save one as dog.mask.png beside it, "
                "or as dog.png in --mask_data_dir."
            )
        facts |= photos
        return {path: facts[mask].photo(mask) for path, mask in masks.items() if mask in facts}

    def _list(self, location: str, flag: str) -> Listing:
        place = _place(location)
        inside = [other.removeprefix(f"{place}/") for other in self.places if other.startswith(f"{place}/")]
        if storage.is_remote(location):
            elsewhere = tuple(f"{name}/" for name in inside)
            root = storage.local_copy(location, self.cache_dir, lambda k: not (is_litter(k) or k.startswith(elsewhere)))
        else:
            root = Path(place)
            _require_folder(root, f"{flag} {location}")
        return list_folder(root, [root / name for name in inside]) if root.exists() else Listing(root)

    def _inspect(self, paths: Sequence[Path], folder: Path) -> dict[Path, Facts]:
        unnamed = {path for path in paths if str(path).encode(errors="replace").decode() != str(path)}
        self.problems += [f"The name {str(path)!a} is not UTF-8. Rename the file." for path in sorted(unnamed)]
        facts, problems = inspect_all([path for path in paths if path not in unnamed], folder, self.cache_dir)
        self.problems += problems
        return facts


def _shape(facts: Facts) -> float:
    return facts.width / facts.height


def _require_folder(path: Path, what: str) -> None:
    try:
        if path.is_dir():
            return
        if path.exists():
            raise BadInput(f"{what} is a file. Give a folder of pictures, and unpack an archive first.")
        beside = [entry.name for entry in path.parent.glob("*") if entry.is_dir()]
    except OSError as error:
        raise BadInput(f"{what} cannot be read: {error.strerror}.") from None
    hint = suggest(path.name, beside, lambda name: str(path.with_name(name)))
    raise BadInput(f"{what} does not exist.{hint or ' Check the path, and in a container that it is mounted.'}")
