"""Prove that pictures are whole, and remember it, so that the next run need not look again."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from ..base.errors import BadInput, Failure
from ..base.storage.folder import replace_file
from .decoding import opened
from .subjects import Photo

# A file system's clock is coarse: a file this fresh could change again and keep its times.
SETTLED_SECONDS = 2


class Facts(NamedTuple):
    digest: str
    width: int
    height: int
    transparent: bool

    def photo(self, path: Path, caption: str | None = None, mask: Photo | None = None) -> Photo:
        return Photo(
            path=path,
            digest=self.digest,
            width=self.width,
            height=self.height,
            caption=caption,
            mask=mask.path if mask else None,
            mask_digest=mask.digest if mask else None,
        )


def describe(path: Path) -> Photo:
    return inspect(path).photo(path)


def inspect(path: Path) -> Facts:
    with opened(path) as image:
        content = path.read_bytes()
        width, height = image.size if image.format == "PNG" and _is_sound_upright_png(content) else _decode(image)
        return Facts(hashlib.sha256(content).hexdigest(), width, height, image.has_transparency_data)


def _is_sound_upright_png(content: bytes) -> bool:
    """PNG carries checksums, which are far quicker to verify than its pixels are to inflate."""
    if any(mark in content for mark in (b"eXIf", b"Raw profile type", b"XML:com.adobe.xmp")):  # may hold an orientation
        return False
    try:
        Image.open(BytesIO(content), formats=["PNG"]).verify()
    except (OSError, SyntaxError, IndexError):
        return False
    return True


def _decode(image: Image.Image) -> tuple[int, int]:
    """Read the picture to its end, and return its upright size."""
    size = image.size
    scaled = image.format in ("JPEG", "MPO") and image.draft(None, (1, 1))  # reads every byte, in far less time
    image.load()  # which turns TIFF and HEIF upright, and takes their orientation away
    width, height = size if scaled else image.size
    with suppress(Exception):  # a malformed EXIF block does not spoil the picture
        if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            return height, width
    return width, height


def inspect_all(paths: Sequence[Path], folder: Path, cache_dir: Path) -> tuple[dict[Path, Facts], list[str]]:
    """The facts of the good pictures among `paths` in `folder`, and what is wrong with each of the others."""
    record = cache_dir / "photos" / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.v1.json"
    known = _recall(record)
    kept: dict[str, Facts] = {}

    def look(path: Path) -> Facts | str:
        stamp = _stamp(path)
        try:
            facts = known.get(stamp or "") or inspect(path)
        except BadInput as error:
            return str(error)
        if stamp:
            kept[stamp] = facts
        return facts

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = dict(zip(paths, pool.map(look, paths), strict=True))
    if kept != known:
        _remember(record, kept)
    good = {path: result for path, result in results.items() if isinstance(result, Facts)}
    return good, [result for result in results.values() if isinstance(result, str)]


def _stamp(path: Path) -> str | None:
    """What changes whenever the file does. `cp -p` can keep a size and a modification time, but not a change time."""
    try:
        stat = path.stat()
    except OSError:
        return None
    settled = time.time() - stat.st_ctime >= SETTLED_SECONDS
    return f"{path}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}" if settled else None


def _recall(record: Path) -> dict[str, Facts]:
    try:
        return {stamp: Facts(*facts) for stamp, facts in json.loads(record.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _remember(record: Path, facts: dict[str, Facts]) -> None:
    with suppress(OSError, Failure):  # the record only saves time
        replace_file(record, json.dumps(facts).encode())
