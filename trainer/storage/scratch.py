"""Each node's own disk: where it is, and whether it has room."""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ..config import Settings
from ..errors import BadInput
from .folder import disk_errors
from .locations import URL, open_store
from .memory import free_memory


def work_folders(settings: Settings) -> tuple[Path, Path]:
    """This run's scratch folder and this node's caches, both created."""
    if settings.work_dir and URL.fullmatch(settings.work_dir):
        raise BadInput("--work_dir is scratch space on each node, and must be a folder.")
    base = Path(settings.work_dir).expanduser().absolute() if settings.work_dir else default_work_dir()
    output = open_store(settings.output_dir).url()
    folders = base / "runs" / hashlib.sha256(output.encode()).hexdigest()[:16], base / "cache"
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise BadInput(
                f"Cannot write to {folder}: {error.strerror}. Set --work_dir to a writable folder."
            ) from None
    return folders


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


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def human_size(size: float) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (0, "kB")) if size >= pair[0])
    return f"{size / (unit or 1e3):.1f} {name}"
