"""One look over a job's inputs, wherever they are kept, which collects every problem under the user's own names."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ..base import storage
from ..base.errors import BadInput
from ..config import Settings
from ..config.spelling import suggest
from .archives import is_archive, unpacked
from .captions import read_captions
from .datasets import dataset_folder
from .folders import Listing, is_litter, list_folder
from .inspection import Facts, inspect_all
from .kohya import NUMBERED

log = logging.getLogger(__name__)

_SHOWN = 200


def place(location: str) -> str:
    """One spelling for each location."""
    if storage.is_remote(location):
        return location.rstrip("/")
    path = Path(location).expanduser()
    return str(path.absolute() if is_archive(str(path)) else path.resolve())  # a link's target may have no ending


class Survey:
    def __init__(self, settings: Settings, cache_dir: Path, apart: Sequence[str | None] = ()) -> None:
        self.settings = settings
        self.problems: list[str] = []
        self.has_read_caption_files = False
        self._cache_dir = cache_dir
        self._can_skip = False
        self._copies: dict[Path, str] = {}
        # Any of these may lie inside the photo folder, and previews or class images must never pass for photos.
        own = [
            settings.output_dir,
            settings.work_dir,
            str(cache_dir),
            settings.reg_data_dir,
            settings.validation_data_dir,
            *settings.reference_data_dir,
            *apart,
        ]
        for subject in settings.each_subject():
            own += [subject.instance_data_dir, subject.class_data_dir, subject.mask_data_dir]
        self._places = {place(location) for location in own if location}
        self._excluded = [Path(each) for each in self._places if not storage.is_remote(each)]

    def open(self, location: str, flag: str) -> Path:
        """The location as a folder on this node."""
        where = place(location)
        if is_archive(where) and not (storage.is_remote(location) and location.endswith("/")):
            root = unpacked(where, self._cache_dir)
            self._copies[root] = where
            return _unwrapped(root)
        if not storage.is_remote(where):
            _require_folder(Path(where), f"{flag} {location}")
            return Path(where)
        inside = tuple(f"{other.removeprefix(f'{where}/')}/" for other in self._places if other.startswith(f"{where}/"))
        root = storage.local_copy(location, self._cache_dir, lambda key: not (is_litter(key) or key.startswith(inside)))
        self._copies[root] = where
        self._excluded += [root / name for name in inside]
        return root

    def open_dataset(self) -> Path:
        name = str(self.settings.dataset_name)
        root = self.open(name, "--dataset_name") if storage.is_remote(name) or is_archive(name) else None
        folder = dataset_folder(self.settings, self._cache_dir, root).resolve()
        if folder.parent.parent == self._cache_dir.resolve():  # made from Parquet, with each row's number for a name
            self._copies[folder] = name
        return folder

    def listing(self, root: Path) -> Listing:
        inside = [folder for folder in self._excluded if root in folder.parents]
        return list_folder(root, inside, self.settings.caption_extension)

    def captions(self, listing: Listing, column: str | None = None) -> dict[Path, str] | None:
        """None if they have problems."""
        captions, problems = read_captions(listing, column)
        self.problems += problems
        self.has_read_caption_files |= any(
            name in listing.captions for each in captions for name in listing.names(each)
        )
        return None if problems else captions

    def inspect(self, paths: Sequence[Path], folder: Path) -> dict[Path, Facts]:
        """The facts of the good pictures. The others are rejected."""
        unnamed = {path for path in paths if str(path).encode(errors="replace").decode() != str(path)}
        facts, problems = inspect_all([path for path in paths if path not in unnamed], folder, self._cache_dir)
        for path in sorted(unnamed):
            self.reject(f"The name {self.named(str(path))!a} is not UTF-8. Rename the file.")
        for problem in problems:
            self.reject(problem)
        return facts

    def reject(self, problem: str) -> None:
        """A problem with one picture, which the job could do without."""
        if self.settings.skip_bad_photos:
            log.warning("Skipped: %s", self.named(problem))
        else:
            self.problems.append(problem)
            self._can_skip = True

    def named(self, text: str) -> str:
        """`text` with the bucket or archive that the user knows in the place of our copy of it."""
        for copy, location in self._copies.items():
            text = text.replace(str(copy), location)
        return text

    def require_no_problems(self) -> None:
        if not (problems := list(dict.fromkeys(self.problems))):
            return
        lines = problems[:_SHOWN] + [f"and {len(problems) - _SHOWN:,} more."] * (len(problems) > _SHOWN)
        lines += ["--skip_bad_photos trains without the pictures that cannot be used."] * self._can_skip
        heading = [f"{len(problems):,} problems with the photos:"] * (len(problems) > 1)
        raise BadInput(("\n  " if heading else " ").join(heading + lines))


def _unwrapped(root: Path) -> Path:
    """Packing a folder puts its name before every path."""
    entries = list(root.iterdir())
    is_wrapped = len(entries) == 1 and entries[0].is_dir() and not NUMBERED.fullmatch(entries[0].name)
    return entries[0] if is_wrapped else root


def _require_folder(path: Path, what: str) -> None:
    try:
        if path.is_dir():
            return
        if path.exists():
            raise BadInput(f"{what} is a file. Give a folder of pictures, or a .zip, .tar or .tar.gz of them.")
        beside = [entry.name for entry in path.parent.glob("*") if entry.is_dir()]
    except OSError as error:
        raise BadInput(f"{what} cannot be read: {error.strerror}.") from None
    hint = suggest(path.name, beside, lambda name: str(path.with_name(name)))
    raise BadInput(f"{what} does not exist.{hint or ' Check the path, and in a container that it is mounted.'}")
