"""Folders that are named as for kohya's scripts: `10_sks dog` is ten repeats with the prompt "sks dog"."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from .captions import tidy
from .folders import PICTURES, Listing, fold, is_litter
from .summary import some

log = logging.getLogger(__name__)

NUMBERED = re.compile(r"([0-9]+)(?:_(.*))?", re.DOTALL)
_UNMISTAKABLE = re.compile(r"[1-9][0-9]{0,2}_\D.*")  # unlike 2024_trip or 01_beach


class Numbered(NamedTuple):
    path: Path
    repeats: int
    prompt: str


def numbered_folders(root: Path) -> list[Numbered]:
    """If there are any, whatever else might hold photos is named in a warning."""
    found, others = [], []
    for path in sorted(root.iterdir(), key=lambda path: (fold(path.name), path)):
        if path.is_dir() and (match := NUMBERED.fullmatch(path.name)) and int(match[1]):
            found.append(Numbered(path, int(match[1]), tidy(match[2] or "")))
        elif not is_litter(path.name) and (path.is_dir() or path.suffix.lower() in PICTURES):
            others.append(path)
    if found and others:
        log.warning('Skipped %s (not a folder with repeats in its name, as in "10_sks dog").', some(others, root))
    return found


def warn_of_numbered_folders(listing: Listing) -> None:
    names = [listing.root.name, *(path.relative_to(listing.root).parent.as_posix() for path in listing.pictures)]
    if name := next(filter(_UNMISTAKABLE.fullmatch, names), None):
        log.warning(
            '"%s" is named as for kohya\'s scripts, but --instance_data_dir takes neither repeats nor a prompt from a '
            "name. For those, give the folder that holds it as --train_data_dir.",
            name.partition("/")[0],
        )
