"""Keeps a node's cache from growing with every run that it has ever served.

A run lists its entries in a file, which it keeps locked. The lock ends with the process, however that ends.
"""

import fcntl
import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path

from ..base.storage.folder import disk_errors, locked

IDLE_BYTES = 8 * 10**9
"""Of the entries that no living run needs, so many stay for later ones."""
_HEX = "[0-9a-f]"
ENTRIES, LISTS = f"{_HEX * 32}/{_HEX * 32}.safetensors", f"{_HEX * 16}.held"
"""The names that runs give. `--work_dir` may be a folder in which the user keeps other files, and those stay."""


def hold(folder: Path, entries: list[Path]) -> ExitStack:
    """Until the result is closed, no run evicts these, which need not exist yet. Evicts others that are long idle."""
    ours = folder / f"{secrets.token_hex(8)}.held"
    with locked(folder / "eviction.lock"), disk_errors(folder), ExitStack() as held:
        held.callback(_remove, ours)
        ours.write_text("\n".join(entry.relative_to(folder).as_posix() for entry in entries))
        held.enter_context(locked(ours))
        for entry in entries:
            with suppress(OSError):
                os.utime(entry)
        _evict(folder)
        return held.pop_all()


def _evict(folder: Path) -> None:
    needed = {folder / name for file in folder.glob(LISTS) for name in _still_held(file)}
    idle = {entry: entry.stat() for entry in folder.glob(ENTRIES) if entry not in needed}
    size = 0
    for entry in sorted(idle, key=lambda entry: idle[entry].st_mtime_ns, reverse=True):
        size += idle[entry].st_size
        if size > IDLE_BYTES:
            _remove(entry)


def _still_held(file: Path) -> list[str]:
    with suppress(FileNotFoundError), file.open() as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:  # its run is alive, or the file system has no locks and cannot tell
            return stream.read().split()
        _remove(file)
    return []


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()
