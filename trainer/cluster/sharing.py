"""More workers than GPUs: refused, unless `--share_gpus` asks for it."""

import math
from collections.abc import Mapping

from .gpus import visible_gpus
from .placement import Placement

SLURM_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")


def too_few_gpus(placement: Placement, environ: Mapping[str, str]) -> str | None:
    """The refusal, with both numbers, if two of this node's workers would be on one GPU."""
    workers, gpus = placement.nproc_per_node, _gpus_of_node(placement, environ)
    if not 0 < gpus < workers or (gpus == 1 and _may_have_its_own(placement, environ)):
        return None
    return (
        f"This node has {workers} workers and {gpus} visible GPU{'s' if gpus > 1 else ''}. "
        "Start fewer workers, ask for more GPUs, or give --share_gpus, which is slow and meant for tests."
    )


def workers_per_gpu(placement: Placement, environ: Mapping[str, str]) -> int:
    """On the fullest GPU, under --share_gpus. Nodes with one host name are one machine, and share its GPUs."""
    workers = sum(slots for host, slots in zip(placement.hosts, placement.slots, strict=True) if host == placement.host)
    gpus = _gpus_of_node(placement, environ)
    return math.ceil(workers / gpus) if gpus else 1


def _may_have_its_own(placement: Placement, environ: Mapping[str, str]) -> bool:
    """Whether the one GPU that this launcher sees may differ from those that the node's other launchers see."""
    if placement.local_rank is None:
        return False
    # srun does not always export its own --gpus-per-task. With --mpi, its tasks are found through MPI.
    tasks = environ.get("SLURM_STEP_TASKS_PER_NODE", "1").partition("(")[0]
    if placement.scheduler == "slurm" or (placement.scheduler == "mpi" and tasks != "1"):
        return True
    # A wrapper script has picked it. If all ranks got the same value instead, another of them refuses.
    return environ.get("CUDA_VISIBLE_DEVICES") == str(placement.local_rank)


def _gpus_of_node(placement: Placement, environ: Mapping[str, str]) -> int:
    """Those that this launcher sees, unless Slurm shows each of the node's tasks only its own."""
    is_task = placement.local_rank is not None and placement.scheduler not in ("torchrun", "deepspeed")
    bindings = [f"{name}={environ[name]}".lower() for name in SLURM_BINDINGS if name in environ]
    is_bound = is_task and any("gpu" in binding and not binding.endswith("none") for binding in bindings)
    is_bound |= is_task and environ.get("SLURM_NTASKS_PER_GPU") == "1"
    return len(visible_gpus()) * (placement.nproc_per_node if is_bound else 1)
