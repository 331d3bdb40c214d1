"""mpirun, which tells a process its rank but not where the others are. MPI carries that one exchange, and no more."""

import functools
import secrets
import socket
import time
from collections import Counter

from ...base.errors import BadInput
from ...config.groups.cluster import ClusterSettings
from ..network import LOOPBACK, free_port
from ..placement import Placement
from .reading import Environ, even_slots, number
from .slurm import is_task

SETTLING_SECONDS = 0.5
"""For all ranks to leave their last collective. MPICH over UCX's TCP can hang in Finalize if one enters it earlier."""


def from_mpi(settings: ClusterSettings, environ: Environ) -> Placement | None:
    under_mpirun = "OMPI_COMM_WORLD_SIZE" in environ or "MPI_LOCALRANKID" in environ
    # `srun --mpi=pmix` sets these as well. Slurm's own variables then say it all, and no MPI library is needed.
    under_pmi = ("PMIX_RANK" in environ or "PMI_RANK" in environ) and not is_task(environ)
    if not (under_mpirun or under_pmi):
        return None
    size = number(environ, "OMPI_COMM_WORLD_SIZE", number(environ, "PMI_SIZE", 0))
    rank, names, port, job_id = (0, [socket.gethostname()], free_port(), "") if size == 1 else _exchange()
    if size and size != len(names):
        raise BadInput(
            f"mpirun started {size} processes, but mpi4py sees {len(names)}: it has loaded another MPI's library. "
            "Set MPI4PY_LIBMPI to the libmpi.so that belongs to this mpirun."
        )
    processes = Counter(names)
    hosts = tuple(processes)
    one_for_each_gpu = len(hosts) < len(names)
    return Placement(
        "mpi",
        hosts,
        slots=tuple(processes.values()) if one_for_each_gpu else even_slots(settings, len(hosts)),
        node_rank=hosts.index(names[rank]),
        master_addr=hosts[0] if len(hosts) > 1 else LOOPBACK,
        master_port=port,
        local_rank=names[:rank].count(names[rank]) if one_for_each_gpu else None,
        job_id=job_id,
    )


@functools.cache  # a process can initialise MPI only once
def _exchange() -> tuple[int, list[str], int, str]:
    """This process's rank, every rank's host, and rank 0's choice of a port and a name for the job."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise BadInput(
            f"Under mpirun the nodes find each other through mpi4py, which does not load: {reason}. "
            "Run `pip install mpi4py` on every node, with libmpi.so on LD_LIBRARY_PATH. "
            "Debian's MPICH needs a link there, called libmpi.so.12, to its libmpich.so.12."
        ) from None
    world = MPI.COMM_WORLD
    rank, names = world.rank, world.allgather(socket.gethostname())
    port, job_id = world.bcast((free_port(), f"mpi {secrets.token_hex(4)}"))
    world.Barrier()
    time.sleep(SETTLING_SECONDS)
    MPI.Finalize()
    return rank, names, port, job_id
