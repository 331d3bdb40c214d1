"""How much host memory can be taken without waking the out-of-memory killer."""

import math
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# By version: the folder, the limit's file, and the statistics that count what cannot be reclaimed.
VERSIONS = {
    "": ("", "memory.max", ("anon", "shmem", "unevictable")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem", "total_unevictable")),
}


def free_memory() -> int:
    """The least of what the machine has and what each control group around us allows, as a pod or a Slurm job is."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in VERSIONS:
                continue
            folder, limit, counted = VERSIONS[controller]
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                files = CGROUPS / folder / level
                with suppress(OSError, ValueError):  # not visible from here, or "max"
                    stats = dict(row.split() for row in (files / "memory.stat").read_text().splitlines())
                    free.append(int((files / limit).read_text()) - sum(int(stats.get(name, 0)) for name in counted))
    return max(0, min(free))


def free_share(ranks: int, gib: float | None) -> int:
    """What this one of a node's `ranks` may take, if together they are to stay within so many GiB."""
    left = (gib or math.inf) * 2**30 / ranks - psutil.Process().memory_info().rss
    return int(max(0, min(free_memory() / ranks, left)))
