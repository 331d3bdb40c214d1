"""Put a set of files into a folder, so that a reader finds the old set, none, or the whole new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import Failure

STAGE = ".partial-model"


@dataclass
class Stage:
    folder: Path
    files: list[str] = field(default_factory=list)
    """Once committed: what was written, as relative paths, with the marker last."""


@contextmanager
def staged(folder: Path, marker: str, *, replaces: tuple[str, ...] = ()) -> Iterator[Stage]:
    """What is written into the stage takes the place of its namesakes in `folder`, and of those in `replaces`.

    The set counts only while its `marker` exists, so that file is the first to go and the last to come.
    """
    scratch = folder / STAGE
    stage = Stage(scratch / "new")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        stage.folder.mkdir(parents=True)
        yield stage
        files = [file for file in stage.folder.rglob("*") if file.is_file()]
        for file in files:
            _sync(file)
        stage.files = _marker_last([file.relative_to(stage.folder).as_posix() for file in files], marker)
        entries = _marker_last([entry.name for entry in stage.folder.iterdir()], marker)
        for name in [*reversed(entries), *replaces]:
            if os.path.lexists(folder / name):
                (folder / name).rename(scratch / f"old-{name}")
        for name in entries:
            (stage.folder / name).rename(folder / name)
        _sync(folder)
    except OSError as error:
        raise Failure(f"Could not write the model to {folder}: {error}. Check its free space and rights.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _marker_last(names: list[str], marker: str) -> list[str]:
    return sorted(names, key=lambda name: (name == marker, name))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
