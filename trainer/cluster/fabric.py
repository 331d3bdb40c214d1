"""What NCCL needs in order to be fast. Without it NCCL says nothing, and falls back to something far slower."""

import contextlib
import ctypes
import logging
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from .gpus import visible_gpus
from .placement import Placement

log = logging.getLogger(__name__)

ADAPTERS = Path("/sys/class/infiniband")  # RoCE and EFA adapters are listed here too
DEVICE_FILES = Path("/dev/infiniband")
SHARED_MEMORY = Path("/dev/shm")
ENOUGH_SHARED_MEMORY = 512 << 20
MOUNT_SHARED_MEMORY = "Give Docker --shm-size=1g, or on Kubernetes mount an emptyDir with `medium: Memory` there."


def fast_adapters() -> list[str]:
    """The RDMA adapters whose link is up."""
    active = set()
    for state in ADAPTERS.glob("*/ports/*/state"):
        with contextlib.suppress(OSError):
            if "ACTIVE" in state.read_text():
                active.add(state.parents[2].name)
    return sorted(active)


def why_unusable(environ: Mapping[str, str]) -> str | None:
    """What keeps NCCL from this node's adapters, with the fix, as far as can be told without trying."""
    for name, value in (("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "Socket")):
        if environ.get(name) == value:
            return f"{name}={value} forbids it. Unset that."
    if not any(DEVICE_FILES.glob("uverbs*")):
        return f"{DEVICE_FILES} is missing. Pass it into the container, or request the RDMA resource for the pod."
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return "libibverbs is missing. Install libibverbs1 and ibverbs-providers."
    return None


def shared_memory() -> int:
    return shutil.disk_usage(SHARED_MEMORY).total if SHARED_MEMORY.is_dir() else 0


def warn_of_small_shared_memory(placement: Placement) -> None:
    """Only NCCL uses it, between the GPUs of one node."""
    on_several_gpus = placement.nproc_per_node > 1 and not placement.local_rank and visible_gpus()
    if on_several_gpus and (size := shared_memory()) < ENOUGH_SHARED_MEMORY:
        log.warning("/dev/shm has %d MiB, which may be too little for NCCL. %s", size >> 20, MOUNT_SHARED_MEMORY)


class FabricWatch:
    """Has one worker's NCCL log its choice of network, and warns if that is sockets on a node that has better."""

    def __init__(self, placement: Placement, folder: Path, environ: Mapping[str, str]) -> None:
        self.adapters = fast_adapters() if placement.nodes > 1 and not placement.local_rank and visible_gpus() else []
        self.obstacle = why_unusable(environ) if self.adapters else None
        self.variables: dict[str, str] = {}
        self._log: Path | None = None
        self._next_look = 0.0
        if self.adapters and not any(name.startswith("NCCL_DEBUG") for name in environ):
            self._log = folder / f"nccl-{placement.node_rank}.log"
            self._log.unlink(missing_ok=True)
            self.variables = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": str(self._log)}
        elif self.obstacle:  # the user's own logging is left as it is
            self._warn()

    def poll(self) -> None:
        if not self._log or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + 1
        with contextlib.suppress(OSError):
            network, ended, _ = self._log.read_text(errors="replace").partition("Using network ")[2].partition("\n")
            if ended:
                self._log = None
                if network.strip() == "Socket":
                    self._warn()

    def _warn(self) -> None:
        advice = self.obstacle or "Set NCCL_DEBUG=INFO to see why. EFA also needs the aws-ofi-nccl plugin."
        log.warning("NCCL is using plain sockets, although this node has %s. %s", ", ".join(self.adapters), advice)
