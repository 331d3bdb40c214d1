"""Pair photos with their masks, and prove that each mask marks something that is trained on."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from ..base.errors import BadInput
from ..config import Settings
from .dataset import own_views
from .decoding import open_mask
from .folders import Listing
from .inspection import Facts
from .subjects import Photo
from .survey import Survey


def find_masks(
    location: str | None, listing: Listing, photos: dict[Path, Facts], survey: Survey, multiple: int
) -> dict[Path, Photo | None]:
    """The photos that can be trained on, each with its mask if it has one. `location` is a folder of masks."""
    if not survey.settings.masked_loss and not location:
        listing.skipped |= dict.fromkeys(listing.masks.values(), "a mask, but --masked_loss is off")
        return dict.fromkeys(photos)
    named = listing.masks | (_masks_in(location, listing, survey) if location else {})
    masks = {path: named[name] for path in photos for name in reversed(listing.names(path)) if name in named}
    facts = survey.inspect(list(dict.fromkeys(masks.values())), listing.root / "masks") | photos
    masks = {path: path for path, found in photos.items() if found.transparent} | masks
    if photos and not masks:
        survey.problems.append(
            f"No photo in {listing.root} has a mask. For dog.jpg, save one as dog.mask.png beside it, "
            "or as dog.png in --mask_data_dir."
        )
    readable = {path: masks[path] for path in photos if masks.get(path) in facts}
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        checked = pool.map(lambda path: _fault(path, masks[path], facts, survey.settings, multiple), readable)
        faults = dict(zip(readable, checked, strict=True))
    for fault in filter(None, faults.values()):
        survey.reject(fault)
    good = {path: facts[mask].photo(mask) for path, mask in readable.items() if not faults[path]}
    return {path: good.get(path) for path in photos if path in good or path not in masks}


def _masks_in(location: str, listing: Listing, survey: Survey) -> dict[str, Path]:
    folder = survey.listing(listing.part_of(survey.open(location, "--mask_data_dir")))
    return {folder.names(path)[1]: path for path in folder.pictures} | folder.masks


def _fault(photo: Path, mask: Path, facts: dict[Path, Facts], settings: Settings, multiple: int) -> str | None:
    ours, theirs = facts[mask].photo(mask), facts[photo].photo(photo)
    if not theirs.has_shape_of(ours):
        sizes = [f"{found.width}x{found.height}" for found in (ours, theirs)]
        return f"{mask} is {sizes[0]}, but its photo is {sizes[1]}. Give them one shape."
    try:
        weights = open_mask(mask, transparency=mask == photo)
    except BadInput as error:
        return str(error)
    if any(view.cut(weights, Image.Resampling.BILINEAR).getbbox() for view in own_views(theirs, settings, multiple)):
        return None
    if weights.getbbox():
        advice = ", or leave out --center_crop" if settings.center_crop else ""
        return (
            f"{mask} marks nothing that is left once the photo is scaled and cropped, so nothing would be learnt from "
            f"it. Crop both around the subject{advice}."
        )
    blank = "wholly transparent" if mask == photo else "all black"
    return f"{mask} is {blank}, so nothing would be learnt from the photo. A mask is white where the subject is."
