"""Launchers that have started one process for each GPU already: torchrun (and accelerate, through it) and deepspeed."""

from ...base.errors import BadInput
from ...config.groups.cluster import ClusterSettings
from ..placement import Placement
from .reading import MAX_WORKERS, Environ, number, port, unnamed_hosts


def from_torchrun(settings: ClusterSettings, environ: Environ) -> Placement | None:
    return _one_rank("torchrun", environ) if "TORCHELASTIC_RUN_ID" in environ and _names_a_rank(environ) else None


def from_deepspeed(settings: ClusterSettings, environ: Environ) -> Placement | None:
    return _one_rank("deepspeed", environ) if "CROSS_RANK" in environ and _names_a_rank(environ) else None


def from_rank_variables(settings: ClusterSettings, environ: Environ) -> Placement | None:
    """Any other launcher. This ranks below Slurm, because a hook of enroot's sets the same variables for each task."""
    return _one_rank("external", environ) if _names_a_rank(environ) else None


def _names_a_rank(environ: Environ) -> bool:
    return all(environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def _one_rank(scheduler: str, environ: Environ) -> Placement:
    rank, local_rank = number(environ, "RANK"), number(environ, "LOCAL_RANK")
    world_size = number(environ, "WORLD_SIZE", least=1)
    each = number(environ, "LOCAL_WORLD_SIZE", number(environ, "LOCAL_SIZE", world_size, least=1), least=1)
    if world_size % each or rank % each != local_rank or each > MAX_WORKERS:
        raise BadInput(
            f"Rank {rank} of {world_size} cannot be local rank {local_rank} of {each}. "
            "Start as many processes on every node, with LOCAL_WORLD_SIZE set to that number."
        )
    hosts = unnamed_hosts(environ["MASTER_ADDR"], world_size // each)
    master_port = port(environ, "MASTER_PORT")
    return Placement(
        scheduler,
        hosts,
        slots=(each,) * len(hosts),
        node_rank=rank // each,
        master_addr=hosts[0],
        master_port=master_port,
        local_rank=local_rank,
        job_id=f"{scheduler} {master_port}",
    )
