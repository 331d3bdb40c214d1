"""The GPUs and the host memory that a job is planned for."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from ..cluster.gpus import visible_gpus
from ..cluster.placement import Placement
from ..cluster.sharing import workers_per_gpu
from ..config import Settings
from .memory import GIB

NVLINKED = re.compile(r"SXM|HBM3|[HB][23]00(?! NVL)")
MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    ranks: int
    node_ranks: int = 0
    """The ranks on each node, if there are several nodes and all have the same number, more than one."""
    gpu_memory: float | None = None
    """In bytes, for each rank. None on a CPU."""
    host_memory: float = float("inf")
    """For each rank, by --host_memory and the container's limit."""
    installed_memory: float = float("inf")
    """For each rank. It only earns a warning, since some machines grow as they are used."""
    has_bf16: bool = True
    has_fp8: bool = True
    has_fast_links: bool = False
    is_cuda: bool = True

    @classmethod
    def find(cls, settings: Settings, placement: Placement, *, described: bool) -> Self:
        """With `described`, --gpu_memory may stand for GPUs that are not here."""
        ranks, cap = placement.world_size, settings.gpu_memory and settings.gpu_memory * GIB
        alike = placement.nodes > 1 and len(set(placement.slots)) == 1 and placement.nproc_per_node > 1
        node_ranks = placement.nproc_per_node if alike else 0
        host_cap = (settings.host_memory or math.inf) * GIB / placement.nproc_per_node
        if not (gpus := visible_gpus()):
            return cls(ranks, node_ranks, cap, host_cap) if cap and described else cls(ranks, node_ranks, is_cuda=False)
        sharers = workers_per_gpu(placement, os.environ) if settings.share_gpus else 1
        return cls(
            ranks,
            node_ranks,
            gpu_memory=cap or min(gpu.memory for gpu in gpus) / sharers,
            host_memory=min(host_cap, _host_memory() / placement.nproc_per_node),
            installed_memory=psutil.virtual_memory().total / placement.nproc_per_node,
            has_bf16=all(gpu.capability >= (8, 0) for gpu in gpus),
            has_fp8=all(gpu.capability >= (8, 9) for gpu in gpus),
            has_fast_links=placement.nodes == 1 and sharers == 1 and bool(NVLINKED.search(gpus[0].name)),
        )

    @property
    def usable_memory(self) -> float:
        """Of the host, for each rank: both allowed and installed."""
        return min(self.host_memory, self.installed_memory)

    @property
    def precision(self) -> str:
        return "no" if not self.is_cuda else "bf16" if self.has_bf16 else "fp16"


def _host_memory() -> float:
    limits = [Path(path).read_text().strip() for path in MEMORY_LIMITS if os.access(path, os.R_OK)]
    return min((int(limit) for limit in limits if limit.isdigit()), default=float("inf"))
