"""`--forget_photos`: all that is made from the photos lies in one folder of the run's own, which goes with the job."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..base.storage import work_folders
from ..base.storage.folder import disk_errors
from ..config import Settings

_PRIVATE, _REMOVED = "photos", "photos.removed"


def photo_cache(settings: Settings, cache_dir: Path) -> Path:
    """Where mirrors of photos, unpacked archives and latents belong."""
    return work_folders(settings.work_dir, settings.output_dir)[0] / _PRIVATE if settings.forget_photos else cache_dir


@contextmanager
def forgetting(settings: Settings, *, staged: bool = False) -> Iterator[None]:
    """However the block ends, the photo cache is removed, by the last of this node's launchers to use it.

    With `staged`, so is the rest of the run's scratch folder, if the block ends well. Otherwise that may hold the only
    copy of a checkpoint.
    """
    if not settings.forget_photos:
        yield
        return
    run, _ = work_folders(settings.work_dir, settings.output_dir)
    private, ended_well = run / _PRIVATE, False
    with run.with_suffix(".lock").open("a+") as lock:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(lock, fcntl.LOCK_SH)
        if private.is_file():
            private.unlink(missing_ok=True)
        try:
            yield
            ended_well = True
        finally:
            if _is_last(lock):
                with disk_errors(run):
                    _remove(private, bar=not ended_well)
                if staged and ended_well:
                    shutil.rmtree(run, ignore_errors=True)


def _is_last(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _remove(private: Path, *, bar: bool) -> None:
    """`bar` leaves an empty file in the folder's place, as a download that a signal cut off goes on until the exit."""
    removed = private.with_name(_REMOVED)
    shutil.rmtree(removed, ignore_errors=True)
    with suppress(FileNotFoundError):
        if private.is_dir():
            private.rename(removed)
        if bar:
            private.touch()
    with suppress(FileNotFoundError):
        shutil.rmtree(removed)
