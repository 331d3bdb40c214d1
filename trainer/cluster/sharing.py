"""More workers than GPUs: refused, unless `--share_gpus` asks for it."""

import math
from collections.abc import Mapping

from .gpus import visible_gpus
from .placement import Placement

SHARE_GPUS = "DREAMFLEET_SHARE_GPUS"
SLURM_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")


def too_few_gpus(placement: Placement, environ: Mapping[str, str]) -> str | None:
    """The refusal, with both numbers, if two of this node's workers would be on one GPU."""
    workers, gpus = placement.nproc_per_node, _gpus_of_node(placement, environ)
    # A wrapper script has picked this rank's GPU. If all ranks got the same value instead, another of them refuses.
    picked = placement.local_rank is not None and environ.get("CUDA_VISIBLE_DEVICES") == str(placement.local_rank)
    if picked or not 0 < gpus < workers:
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


def _gpus_of_node(placement: Placement, environ: Mapping[str, str]) -> int:
    """Those that this launcher sees, unless Slurm shows each of the node's tasks only its own."""
    is_task = placement.local_rank is not None and placement.scheduler not in ("torchrun", "deepspeed")
    bindings = [f"{name}={environ[name]}".lower() for name in SLURM_BINDINGS if name in environ]
    is_bound = is_task and any("gpu" in binding and not binding.endswith("none") for binding in bindings)
    return len(visible_gpus()) * (placement.nproc_per_node if is_bound else 1)
