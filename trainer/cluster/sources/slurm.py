"""Slurm, with one task for each node or one for each GPU."""

from ...base.errors import BadInput
from ...config.groups.cluster import ClusterSettings
from ..nodelist import expand_counts, expand_hosts
from ..placement import Placement
from .reading import Environ, even_slots, number

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps
PORTS = range(20_000, 29_000)  # below both the ephemeral ports and torch's usual ones


def is_task(environ: Environ) -> bool:
    """Whether srun started this command everywhere. A batch script or a shell has most of the same variables."""
    return number(environ, "SLURM_STEP_ID", FIRST_SPECIAL_STEP) < FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environ


def from_slurm(settings: ClusterSettings, environ: Environ) -> Placement | None:
    nodelist = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    if not nodelist:
        return None
    hosts = tuple(expand_hosts(nodelist))
    tasks, obstacle = [1] * len(hosts), ""
    if is_task(environ):
        if counts := environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE"):
            tasks = expand_counts(counts)
        if len(tasks) != len(hosts):
            raise BadInput(f"Slurm counts tasks for {len(tasks)} nodes but lists {len(hosts)}. Start this with srun.")
    elif len(hosts) == 1 or settings.num_machines == 1:
        return None
    else:
        obstacle = (
            f"This Slurm job has {len(hosts)} nodes, but the command was started on one. "
            "Put `srun` before it, or give --num_machines 1 to use this node alone."
        )
    one_for_each_gpu = max(tasks) > 1
    job = number(environ, "SLURM_JOB_ID", 0)
    return Placement(
        "slurm",
        hosts,
        slots=tuple(tasks) if one_for_each_gpu else even_slots(settings, len(hosts)),
        node_rank=number(environ, "SLURM_NODEID", 0),
        master_addr=hosts[0],
        master_port=PORTS[job % len(PORTS)],
        local_rank=number(environ, "SLURM_LOCALID") if one_for_each_gpu else None,
        job_id=f"slurm {job}.{environ.get('SLURM_STEP_ID')}",
        obstacle=obstacle,
    )
