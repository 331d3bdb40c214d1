"""Sort a folder's files into photos, their side files, and whatever else has collected there."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from ..base.errors import BadInput
from .decoding import looks_like_picture

MAX_FILES = 500_000

PICTURES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif", ".tif", ".tiff"}
PICTURES |= {".bmp", ".gif", ".jp2", ".ppm", ".pgm"}
CAPTIONS = {".txt", ".caption"}
METADATA = {"metadata.jsonl", "metadata.csv"}
_MASK = re.compile(r"(.+)(\.mask|-masklabel)")
_LABEL = re.compile(r".+-(masklabel\d+|condlabel)")  # OneTrainer's
_LITTER = re.compile(
    r"(\.|~\$).*|.*~|.*:zone\.identifier|.*\.(aae|xmp|lnk|tmp|bak|part|crdownload)|(eh)?thumbs(_vista)?\.db|desktop\.ini"
    r"|icon\r|__macosx|__pycache__|@eadir|@recycle|@recently-snapshot|#recycle|#snapshot|\$recycle\.bin"
    r"|system volume information|recycler|lost\+found",
    re.IGNORECASE | re.DOTALL,
)
_REASONS = {
    "video": {".mov", ".mp4", ".m4v", ".avi", ".mkv", ".webm"},
    "camera raw: export it as JPEG": {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"},
    "an archive: unpack it": {".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"},
    "a format that is not read: export it as PNG": {".jxl", ".psd", ".xcf", ".svg", ".exr"},
}


def is_litter(relative: str) -> bool:
    """Whether an operating system, editor or file server left this, or a folder on the way to it."""
    return any(_LITTER.fullmatch(part) for part in PurePath(relative).parts)


def fold(name: str) -> str:
    """A name as macOS and Windows compare it: neither letter case nor the way that accents are stored matters."""
    return unicodedata.normalize("NFC", name).casefold()


@dataclass
class Listing:
    root: Path
    pictures: list[Path] = field(default_factory=list)
    metadata: list[Path] = field(default_factory=list)
    captions: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """By the folded name of what they describe, like `masks`."""
    masks: dict[str, Path] = field(default_factory=dict)
    skipped: dict[Path, str] = field(default_factory=dict)
    """Each with the reason. Litter is not worth a mention."""
    subfolder: str = ""
    """Where a folder of masks or references that also serves other photos may keep those of these."""

    def part_of(self, shared: Path) -> Path:
        return shared / self.subfolder if (shared / self.subfolder).is_dir() else shared

    def name(self, path: Path) -> str:
        return fold(path.relative_to(self.root).as_posix())

    def names(self, picture: Path) -> tuple[str, str]:
        """What a side file may be called, before its own ending: dog.jpg.txt, or dog.txt."""
        return self.name(picture), self.name(picture.with_suffix(""))


def list_folder(root: Path, exclude: Collection[Path] = (), caption_ending: str | None = None) -> Listing:
    """Everything under `root` but the folders in `exclude`, in an order that no file system affects."""
    listing = Listing(root)
    files = []
    for path in _walk(root, {folder.resolve() for folder in exclude}):
        files.append(path)
        if len(files) > MAX_FILES:
            raise BadInput(f"{root} holds more than {MAX_FILES:,} files, which is the limit. Is it the right folder?")
    for path in sorted(files, key=lambda path: (listing.name(path), path)):
        _file_away(path, listing, {caption_ending} if caption_ending else CAPTIONS)
    return listing


def _walk(root: Path, seen: set[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise BadInput(f"{error.filename} cannot be listed: {error.strerror}.")

    seen.add(root.resolve())
    for parent, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        if parent != str(root) and "metrics.jsonl" in files:  # another run's output, full of previews
            folders.clear()
            continue
        entered = []
        for name in sorted(folders):
            if not is_litter(name) and (real := Path(parent, name).resolve()) not in seen:  # links may form a loop
                seen.add(real)
                entered.append(name)
        folders[:] = entered
        yield from (Path(parent, name) for name in files if not is_litter(name))


def _file_away(path: Path, listing: Listing, caption_endings: set[str]) -> None:
    suffix, stem = path.suffix.lower(), listing.name(path.with_suffix(""))
    if path.exists() and not path.is_file():
        listing.skipped[path] = "not a regular file"
    elif path.name.lower() in METADATA:
        listing.metadata.append(path)
    elif suffix in caption_endings:
        listing.captions[stem.removesuffix(".txt")].append(path)  # Notepad hides the ending that it adds
    elif suffix in CAPTIONS:
        listing.skipped[path] = "--caption_extension names another ending"
    elif suffix in PICTURES and _LABEL.fullmatch(stem):
        listing.skipped[path] = "a label, and not a photo; the mask that counts is NAME-masklabel.png"
    elif suffix in PICTURES and (mask := _MASK.fullmatch(stem)):
        listing.masks[mask[1]] = path
    elif suffix in PICTURES or looks_like_picture(path):
        listing.pictures.append(path)
    else:
        listing.skipped[path] = next((why for why, endings in _REASONS.items() if suffix in endings), "not a picture")
