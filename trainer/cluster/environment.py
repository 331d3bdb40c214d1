"""What a worker inherits: the launcher's variables, less what other launchers left, plus its place and threads."""

import contextlib
import logging
import math
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from . import network
from .placement import Placement
from .sharing import workers_per_gpu

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]
CGROUP = Path("/sys/fs/cgroup")
# Under these, torch would look for torchrun's store, and accelerate and DeepSpeed would take orders from elsewhere.
FOREIGN = ("TORCHELASTIC_", "ACCELERATE_", "OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MPI_LOCAL")


def worker_variables(
    placement: Placement, address: str, environ: Mapping[str, str], share_gpus: bool = False
) -> dict[int, dict[str, str]]:
    """What is set for each local rank. `address` is this node's on the network where the nodes met."""
    defaults = {"OMP_NUM_THREADS": str(threads_per_worker(placement, environ))}
    # Left alone, gloo offers the address of the host's name, which is often 127.0.1.1, or none that resolves.
    if interface := network.interfaces().get(network.LOOPBACK if placement.nodes == 1 else address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    if sharing := share_gpus and workers_per_gpu(placement, environ) > 1:
        defaults["NCCL_IB_DISABLE"] = "1"
        if interface and (placement.nodes == 1 or network.is_loopback(address)):
            defaults["NCCL_SOCKET_IFNAME"] = interface
    variables = {}
    for local_rank in placement.local_ranks:
        if sharing:  # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts
            defaults["NCCL_HOSTID"] = f"dreamfleet-rank-{placement.rank(local_rank)}"
        chosen = {name: environ.get(name) or default for name, default in defaults.items()}
        variables[local_rank] = placement.variables(local_rank) | chosen
    return variables


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in environ.items() if not name.startswith(FOREIGN)}
    if PACKAGE.parent.name not in ("site-packages", "dist-packages"):  # a checkout, which need not be installed
        kept["PYTHONPATH"] = os.pathsep.join(filter(None, (str(PACKAGE.parent), environ.get("PYTHONPATH"))))
    return kept


def render(placement: Placement, variables: dict[int, dict[str, str]], folder: Path) -> None:
    """For people and for other tools. Only our own variables are written, since the inherited ones hold secrets."""
    files = {"hostfile": placement.hostfile}
    for values in variables.values():
        files[f"rank-{values['RANK']}.env"] = "".join(f"{name}={shlex.quote(text)}\n" for name, text in values.items())
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def threads_per_worker(placement: Placement, environ: Mapping[str, str]) -> int:
    cpus = min(len(_affinity()), cgroup_cpus()) / placement.nproc_per_node
    if placement.scheduler == "slurm" and (per_task := environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        cpus = min(len(_affinity()), int(per_task)) / len(placement.local_ranks)
    return max(1, int(cpus))


def cgroup_cpus() -> float:
    """A container's CPU limit, which the count of cores does not show."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in files).split())
            if quota > 0:
                return quota / period
    return math.inf


def loosen_binding(placement: Placement) -> None:
    """Open MPI binds each process to one core unasked, and all of a node's workers would inherit that one core."""
    on_one_core = len(_affinity()) <= 2 < (os.cpu_count() or 1) or len(_affinity()) == 1 < (os.cpu_count() or 1)
    if on_one_core and placement.scheduler == "mpi":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, range(os.cpu_count() or 1))  # the kernel keeps this within the job's cpuset
    elif on_one_core and placement.scheduler == "slurm" and len(placement.local_ranks) > 1:
        log.warning("Slurm gave this node's workers one core between them. Pass --cpus-per-task to srun.")


def _affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
