"""An edit's reference pictures: what each photo looked like before."""

from collections.abc import Sequence
from pathlib import Path

from ..base import storage
from ..base.errors import BadInput
from ..config import Settings
from ..config.groups.data import COLUMN
from .datasets import column_folder
from .folders import Listing
from .forgetting import photo_cache
from .inspection import describe
from .subjects import Photo, Subject
from .survey import Survey
from .views import View, buckets, nearest


def with_references(photos: Sequence[Photo], listing: Listing, survey: Survey) -> tuple[Photo, ...]:
    """Each photo with its namesake from every folder of references. One that lacks any is rejected."""
    folders = [_partners(photos, listing, location, survey) for location in survey.settings.reference_data_dir]
    return tuple(
        photo.model_copy(update={"references": tuple(folder[photo] for folder in folders)})
        for photo in photos
        if all(photo in folder for folder in folders)
    )


def preview_references(settings: Settings, subjects: Sequence[Subject], cache_dir: Path) -> tuple[Photo, ...]:
    """What previews start from."""
    chosen = (open_reference(each, photo_cache(settings, cache_dir)) for each in settings.validation_image)
    return tuple(chosen) or subjects[0].photos[0].references


def open_reference(location: str, cache_dir: Path) -> Photo:
    """One picture, here or in a bucket."""
    path = Path(location).expanduser().absolute()
    if storage.is_remote(location):
        prefix, _, name = location.rpartition("/")
        path = storage.local_copy(prefix, cache_dir, lambda key: key == name) / name
    if not path.is_file():
        raise BadInput(f"There is no picture at {location}. Name a JPEG or PNG file.")
    return describe(path)


def reference_views(references: Sequence[Photo], settings: Settings, multiple: int) -> list[View]:
    """The middle of each, at the training size that suits the first."""
    sizes = buckets(settings, multiple)
    return [View.at(0.5, photo, nearest(references[0], sizes)) for photo in references]


def _folder(location: str, listing: Listing, survey: Survey) -> Path:
    if not location.startswith(COLUMN):
        return listing.part_of(survey.open(location, "--reference_data_dir"))
    column = location.removeprefix(COLUMN)
    if not (folder := column_folder(listing.root, column)).is_dir():
        raise BadInput(
            f"The references are in the column {column}, so the photos must come from --dataset_name, and not from "
            f"{listing.root}. For folders of photos, give --reference_data_dir a folder."
        )
    return folder


def _partners(photos: Sequence[Photo], listing: Listing, location: str, survey: Survey) -> dict[Photo, Photo]:
    folder = survey.listing(_folder(location, listing, survey))
    if folder.root == listing.root:
        raise BadInput(f"--reference_data_dir {location} is the photos' own folder. Name that of the pictures before.")
    named: dict[str, list[Path]] = {}
    for path in folder.pictures:
        for name in folder.names(path):
            named.setdefault(name, []).append(path)
    paths = {}
    for photo in photos:
        found = next(filter(None, map(named.get, listing.names(photo.path))), [])
        if len(found) == 1:
            paths[photo] = found[0]
        elif found:
            survey.reject(f"{photo.path} could be paired with {found[0]} or with {found[1]}. Remove one.")
        else:
            survey.reject(f"{photo.path} has no reference of the same name in {location}.")
    facts = survey.inspect(list(dict.fromkeys(paths.values())), folder.root)
    partners = {photo: facts[path].photo(path) for photo, path in paths.items() if path in facts}
    for photo, partner in list(partners.items()):
        if not photo.has_shape_of(partner):
            sizes = [f"{each.width}x{each.height}" for each in (partner, photo)]
            survey.reject(f"{partner.path} is {sizes[0]}, but its photo is {sizes[1]}. Give them one shape.")
            del partners[photo]
    return partners
