"""A scheduler is one function, from the settings and the environment to a placement or nothing."""

import os
import re
from dataclasses import replace

from ...base.errors import BadInput
from ...config.groups.cluster import ClusterSettings
from ..placement import Placement
from .explicit import from_flags, from_hostfile, single_machine
from .kubernetes import from_indexed_job, from_kubeflow, from_pytorch_job
from .launchers import from_deepspeed, from_rank_variables, from_torchrun
from .mpi import from_mpi
from .reading import Environ
from .slurm import from_slurm

# Launchers nest, and the inner one inherits the outer one's variables, so the innermost comes first.
SOURCES = (
    from_torchrun,
    from_deepspeed,
    from_mpi,
    from_hostfile,
    from_flags,
    from_slurm,
    from_kubeflow,
    from_pytorch_job,
    from_rank_variables,
    from_indexed_job,
)
GPU_ID = re.compile(r"[0-9]+|(GPU|MIG)-[\w/-]+")


def find_placement(settings: ClusterSettings, environ: Environ = os.environ) -> Placement:
    _hide_unwanted_gpus(settings)
    found = (source(settings, environ) for source in SOURCES)
    placement = next(filter(None, found), None) or single_machine(settings)
    _check(placement, settings)
    return replace(
        placement,
        master_addr=settings.main_process_ip or placement.master_addr,
        master_port=settings.main_process_port or placement.master_port,
    )


def _hide_unwanted_gpus(settings: ClusterSettings) -> None:
    """From this process, before it counts them, and so from its workers."""
    wanted = (settings.gpu_ids or "all").replace(" ", "")
    if settings.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif wanted != "all":
        ids, allowed = wanted.split(","), os.environ.get("CUDA_VISIBLE_DEVICES")
        if len(set(ids)) < len(ids) or not all(map(GPU_ID.fullmatch, ids)):
            raise BadInput(f"--gpu_ids is {settings.gpu_ids!r}. Write `all`, or different numbers such as 0,2.")
        if allowed is not None and not set(ids) <= set(allowed.replace(" ", "").split(",")):
            raise BadInput(f"--gpu_ids {wanted} reaches beyond CUDA_VISIBLE_DEVICES={allowed}. Leave out one of them.")
        os.environ["CUDA_VISIBLE_DEVICES"] = wanted


def _check(placement: Placement, settings: ClusterSettings) -> None:
    """A setting that the scheduler contradicts is refused, never dropped."""
    source = placement.scheduler
    if not 0 <= placement.node_rank < placement.nodes:
        raise BadInput(
            f"This is node {placement.node_rank} ({source}), but the job has {placement.nodes}, counted from 0. "
            "Correct --machine_rank or --num_machines."
        )
    if placement.local_ranks.stop > placement.nproc_per_node:
        raise BadInput(
            f"This is local rank {placement.local_rank} ({source}), but the node has {placement.nproc_per_node}, "
            "counted from 0. Unset the rank variables that another launcher left behind."
        )
    actual = {
        "num_machines": placement.nodes,
        "num_processes": placement.world_size,
        "nproc_per_node": placement.nproc_per_node,
    }
    for name, count in actual.items():
        if (asked := getattr(settings, name)) not in (None, count):
            raise BadInput(f"--{name} is {asked}, but the job ({source}) has {count}. Correct it, or leave it out.")
