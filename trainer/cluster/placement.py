"""Where this process stands in the job. The hostfile and the ranks' variables are pure functions of that."""

from dataclasses import dataclass

MAX_NODES = 65_536
"""More than any cluster has. Counts and lists beyond it are mistakes, and are refused before they fill the memory."""


@dataclass(frozen=True)
class Placement:
    scheduler: str
    hosts: tuple[str, ...]
    """Where the source does not name the other nodes, they are `node-1`, `node-2`, … until they have met."""
    slots: tuple[int, ...]
    """How many workers each host runs."""
    node_rank: int
    master_addr: str
    master_port: int
    local_rank: int | None = None
    """Set when the scheduler has started one process for each GPU. This one then answers for that rank alone."""
    job_id: str = ""
    """What tells this job from others that meet on the same host, if the scheduler knows."""
    obstacle: str = ""
    """Why this placement can be planned but not started from here."""

    @property
    def nodes(self) -> int:
        return len(self.hosts)

    @property
    def host(self) -> str:
        return self.hosts[self.node_rank]

    @property
    def nproc_per_node(self) -> int:
        return self.slots[self.node_rank]

    @property
    def world_size(self) -> int:
        return sum(self.slots)

    @property
    def local_ranks(self) -> range:
        """The workers that this process starts."""
        return range(self.nproc_per_node) if self.local_rank is None else range(self.local_rank, self.local_rank + 1)

    def rank(self, local_rank: int) -> int:
        return sum(self.slots[: self.node_rank]) + local_rank

    @property
    def launcher(self) -> int:
        """This process's place among all that start workers. Launcher 0 leads."""
        return self.node_rank if self.local_rank is None else self.rank(self.local_rank)

    @property
    def launcher_nodes(self) -> list[int]:
        """The node of each launcher."""
        if self.local_rank is None:
            return list(range(self.nodes))
        return [node for node, slots in enumerate(self.slots) for _ in range(slots)]

    @property
    def shape(self) -> str:
        """What all launchers of one job have in common, in words."""
        each = self.slots[:1] if len(set(self.slots)) == 1 else self.slots
        started = "" if self.local_rank is None else ", started one by one"
        return f"{self.nodes} nodes of {'+'.join(map(str, each))} workers{started}"

    @property
    def hostfile(self) -> str:
        """In the form that both DeepSpeed and Open MPI read."""
        slots: dict[str, int] = {}
        for host, count in zip(self.hosts, self.slots, strict=True):
            slots[host] = slots.get(host, 0) + count  # DeepSpeed refuses a host that is listed twice
        return "".join(f"{host} slots={count}\n" for host, count in slots.items())

    def variables(self, local_rank: int) -> dict[str, str]:
        """What torch.distributed, accelerate and DeepSpeed read to find a worker's place."""
        values = {
            "RANK": self.rank(local_rank),
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self.nproc_per_node,
            "LOCAL_SIZE": self.nproc_per_node,
            "GROUP_RANK": self.node_rank,
            "CROSS_RANK": self.node_rank,
            "CROSS_SIZE": self.nodes,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
        }
        return {name: str(value) for name, value in values.items()}
