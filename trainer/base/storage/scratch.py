"""Each node's own disk: where it is, and whether it has room."""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ..errors import BadInput
from ..memory import free_memory
from .folder import disk_errors
from .locations import URL, open_store


def work_folders(work_dir: str | None, output_dir: str) -> tuple[Path, Path]:
    """This run's scratch folder and this node's caches, both created."""
    cache = cache_folder(work_dir)
    run = hashlib.sha256(open_store(output_dir).url().encode()).hexdigest()[:16]
    return require_writable(cache.parent / "runs" / run, "--work_dir"), cache


def cache_folder(work_dir: str | None) -> Path:
    if work_dir and URL.fullmatch(work_dir):
        raise BadInput("--work_dir is scratch space on each node, and must be a folder.")
    base = Path(work_dir).expanduser().absolute() if work_dir else default_work_dir()
    return require_writable(base / "cache", "--work_dir")


def require_writable(folder: Path, flag: str) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. Set {flag} to a writable folder.") from None
    return folder


def default_work_dir() -> Path:
    """Not in the home folder, which on a cluster is shared and small, and in a container often read-only."""
    try:
        folder = Path(tempfile.gettempdir()) / f"dreamfleet-{os.getuid()}"
    except FileNotFoundError:
        raise BadInput("This machine has no writable temporary folder. Set --work_dir to a writable folder.") from None
    with disk_errors(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # compiled kernels are loaded from here
        raise BadInput(f"{folder} belongs to another user. Set --work_dir to a folder of your own.")
    return folder


def require_space(folder: Path, size: int, purpose: str, flag: str) -> None:
    if is_in_ram(folder) and (free := free_memory()) < size:
        raise BadInput(
            f"{folder} is in RAM (tmpfs), where files count against the job's memory. {human_size(free)} of that is "
            f"free, and {purpose} needs {human_size(size)} there. Point {flag} at a disk, or ask for more memory."
        )
    disk = shutil.disk_usage(_nearest_existing(folder))
    if disk.total and disk.free < size:  # mounted buckets report no size at all
        raise BadInput(
            f"{folder} has {human_size(disk.free)} free, and {purpose} needs {human_size(size)} there. "
            f"Free some space, or point {flag} at a larger disk."
        )


def is_in_ram(path: Path) -> bool:
    with suppress(OSError):
        device = _nearest_existing(path).stat().st_dev
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return mount.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs", "devtmpfs")
    return False


def can_write(folder: Path) -> bool:
    """Whether files could be put in a folder, which need not exist yet."""
    return (existing := _nearest_existing(folder)).is_dir() and os.access(existing, os.W_OK)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.access(each, os.F_OK))


def human_size(size: float) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (0, "kB")) if size >= pair[0])
    return f"{size / (unit or 1e3):.1f} {name}"
