"""Photos in a zip or tar, which a stranger may have made: checked whole, and only then unpacked into scratch space."""

import hashlib
import lzma
import posixpath
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from ..base import storage
from ..base.errors import BadInput
from ..base.storage.folder import NO_ROOM, disk_errors, locked
from ..base.storage.scratch import human_size, require_space
from ..base.storage.store import is_contained
from .folders import is_litter

MAX_MEMBERS = 100_000
MAX_BYTES = 50 * 10**9
MAX_RATIO = 100
ANY_RATIO_BELOW = 10**8  # a few masks or plain bitmaps shrink by far more
_TAR_HEADER_BYTES = 2**20
_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, ValueError, RuntimeError)


class _Member(NamedTuple):
    name: str
    size: int
    is_folder: bool
    is_file: bool
    extract: Callable[[Path], object]


def is_archive(location: str) -> bool:
    return location.lower().endswith(_ENDINGS) and not Path(location).is_dir()


def unpacked(location: str, cache_dir: Path) -> Path:
    """A folder with the files of the archive at an absolute path or URL. Each version is unpacked once."""
    parent, _, key = location.rpartition("/")
    store = storage.open_with_retries(parent or "/")
    if (entry := store.list(key).get(key)) is None:
        raise BadInput(f"{location} does not exist. Check its name.")
    if entry.size > MAX_BYTES:
        raise BadInput(f"{location} is larger than {human_size(MAX_BYTES)}, the limit for an archive.")
    is_remote = storage.is_remote(location)
    version = (location, entry, None if is_remote else Path(location).stat().st_ctime_ns)
    folder = cache_dir / "archives" / hashlib.sha256(ascii(version).encode()).hexdigest()[:32]
    with locked(folder.with_suffix(".lock")), disk_errors(folder):
        if folder.is_dir():
            return folder
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            file, draft = Path(scratch, "archive") if is_remote else Path(location), Path(scratch, "files")
            if is_remote:
                require_space(folder.parent, entry.size, f"a copy of {location}", "--work_dir")
                store.download(key, file)
            draft.mkdir()
            _unpack(file, draft, location)
            draft.rename(folder)
    return folder


def _unpack(file: Path, folder: Path, location: str) -> None:
    try:
        with _open_zip(file) if location.lower().endswith(".zip") else tarfile.open(file, tarinfo=_Header) as archive:
            members = _zip_members(archive) if isinstance(archive, zipfile.ZipFile) else _tar_members(archive)
            wanted = _checked(members, file.stat().st_size, location)
            require_space(folder, sum(member.size for member in wanted), f"unpacking {location}", "--work_dir")
            for member in wanted:
                member.extract(folder)
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None) in NO_ROOM:
            raise
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
        raise BadInput(f"{location} cannot be unpacked ({reason}). Pack or copy it again.") from None


def _checked(members: Iterable[_Member], packed: int, location: str) -> list[_Member]:
    """The files to unpack. Limits apply member by member, since merely listing a tar inflates it."""
    wanted: dict[str, _Member] = {}
    total = 0
    for number, member in enumerate(members, 1):
        total += member.size
        if number > MAX_MEMBERS:
            raise BadInput(f"{location} has more than {MAX_MEMBERS:,} members, the limit for an archive.")
        if total > MAX_BYTES:
            raise BadInput(f"{location} unpacks to more than {human_size(MAX_BYTES)}, the limit for an archive.")
        if total > max(ANY_RATIO_BELOW, MAX_RATIO * packed):
            raise BadInput(f"{location} unpacks to more than {MAX_RATIO} times its size, the limit for an archive.")
        if member.is_folder:
            continue
        name = posixpath.normpath(member.name)
        if ".." in member.name.split("/") or not is_contained(name):
            raise BadInput(f"{member.name!r} in {location} points outside the archive. Pack it with relative paths.")
        if is_litter(name):
            continue
        if not member.is_file:
            raise BadInput(f"{member.name!r} in {location} is a link or a device. Pack the file itself.")
        if wanted.setdefault(name, member) is not member:
            raise BadInput(f"{location} holds two files called {name!r}. Rename one.")
    return list(wanted.values())


def _open_zip(file: Path) -> zipfile.ZipFile:
    with suppress(UnicodeDecodeError):  # macOS writes UTF-8 names without marking them so
        return zipfile.ZipFile(file, metadata_encoding="utf-8")
    return zipfile.ZipFile(file)


def _zip_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    for info in archive.infolist():
        if info.flag_bits & 1:
            raise zipfile.BadZipFile("it needs a password")
        info.filename = info.filename.replace("\\", "/")  # as Windows PowerShell writes them
        is_folder, is_link = info.filename.endswith("/"), stat.S_ISLNK(info.external_attr >> 16)
        yield _Member(info.filename, info.file_size, is_folder, not is_link, partial(archive.extract, info))


def _tar_members(archive: tarfile.TarFile) -> Iterator[_Member]:
    archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none
    for info in archive:
        extract = partial(archive.extract, info, set_attrs=False)
        yield _Member(info.name, info.size, info.isdir(), info.isfile(), extract)
    # tarfile takes a broken header for the end, and stops short of gzip's checksum.
    if set(archive.fileobj.read(_TAR_HEADER_BYTES) if archive.fileobj else b"") != {0}:
        raise tarfile.ReadError("it is damaged or cut short")


class _Header(tarfile.TarInfo):
    """tarfile reads a long name or an extended header into memory, whatever its size."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (header.size > _TAR_HEADER_BYTES and not header.isfile()):
            raise ValueError("a header has an impossible size")
        return header
