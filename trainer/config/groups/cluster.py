from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from . import Group


class ClusterSettings(Group):
    """Cluster"""

    nproc_per_node: PositiveInt | None = None
    """Workers on each node (default: one for each visible GPU, or 1)."""
    gpu_ids: str | None = None
    """The GPUs to use on each node, such as 0,2 (default: all)."""
    share_gpus: bool = False
    """Allow more workers than GPUs. NCCL then uses sockets between them, so this is for tests and not for speed."""
    cpu: bool = False
    """Train on the CPU, even where there is a GPU."""
    num_processes: PositiveInt | None = None
    """Workers on all nodes together."""
    hostfile: str | None = None
    """A file that lists the nodes, as DeepSpeed, Open MPI or MPICH write it. Slurm and mpirun need none."""
    num_machines: PositiveInt | None = None
    """How many nodes there are, on Kubernetes or on plain hosts with no hostfile."""
    machine_rank: NonNegativeInt | None = None
    """This node's place among them, from 0 (default: from the scheduler or the hostfile)."""
    main_process_ip: str | None = None
    """The name or address at which the others reach node 0 (default: its host name)."""
    main_process_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port on node 0 where the nodes meet (default: one that no other job uses)."""
    join_timeout: PositiveFloat = 900
    """Seconds to wait for late nodes at the start."""
    peer_timeout: Annotated[float, Field(ge=3)] = 40
    """Seconds of silence after which a node or a worker counts as lost. Slow work is not silence."""
    max_idle_restarts: PositiveInt = 5
    """Give up, with exit code 2, when this many starts in a row have stored no checkpoint, picture or cache."""
    outcome_file: str | None = None
    """A file that receives the whole job's exit code and its cause, on one line, for batch scripts to read."""
