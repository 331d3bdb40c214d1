"""This rank among the others. Control messages travel over gloo, so that agreeing never waits for a GPU."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist

from ..base.errors import Failure

T = TypeVar("T")

# A rank may wait hours for another's download or upload. Noticing dead peers is the launcher's job.
GLOO_TIMEOUT = timedelta(days=7)
# No such wait goes through NCCL, so there a long one means a GPU that hangs, which the launcher cannot see.
NCCL_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    control: dist.ProcessGroup
    background: dist.ProcessGroup
    """A second such group, for a save to agree on while the loop uses the first."""

    @classmethod
    def join(cls) -> Self:
        """Meet the other ranks, as named by the variables that the launcher set."""
        local_rank = int(os.environ["LOCAL_RANK"])
        device, backend = torch.device("cpu"), "gloo"
        if torch.cuda.is_available():
            # Where the scheduler gives each task a GPU of its own, that GPU is device 0 whatever the local rank.
            device = torch.device("cuda", local_rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
            backend = "nccl"
        # As torch's defaults, since DeepSpeed makes groups of its own and names no timeout for them.
        dist.distributed_c10d.default_pg_timeout = GLOO_TIMEOUT
        dist.distributed_c10d.default_pg_nccl_timeout = NCCL_TIMEOUT
        dist.init_process_group(backend)
        groups = [cast(dist.ProcessGroup, dist.new_group(backend="gloo")) for _ in range(2)]
        return cls(dist.get_rank(), dist.get_world_size(), local_rank, device, *groups)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def is_node_leader(self) -> bool:
        return self.local_rank == 0

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        votes = torch.tensor(flags, dtype=torch.uint8)
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.control)
        return [bool(vote) for vote in votes]

    def gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        items = [item] * dist.get_world_size(self.control)
        dist.all_gather_object(items, item, group=self.control)
        return items

    def on_every_rank(self, action: Callable[[], T]) -> list[T]:
        """Each rank's result. If the action raised a `Failure` anywhere, the first of them is raised everywhere."""
        try:
            outcomes: list[Any] = self.gather(action())
        except Failure as failure:
            outcomes = self.gather(failure)
        if failures := [each for each in outcomes if isinstance(each, Failure)]:
            raise failures[0]
        return outcomes

    def on_leader(self, action: Callable[[], T]) -> T:
        """The leader's result or `Failure`, on every rank."""
        return self.on_every_rank(lambda: [action()] if self.is_leader else [])[0][0]

    def barrier(self) -> None:
        dist.barrier(group=self.control)

    def leave(self) -> None:
        """Together, so that no rank reports success before all have stored their part."""
        self.barrier()
        dist.destroy_process_group()
