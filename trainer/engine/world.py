"""This rank among the others. Control messages travel over gloo, so that agreeing never waits for a GPU."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Self, TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")

# A rank may wait hours for another's download or upload. Noticing dead peers is the launcher's job.
PATIENCE = timedelta(days=7)
# No such wait goes through NCCL, so there a long one means a GPU that hangs, which the launcher cannot see.
GPU_PATIENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    control: dist.ProcessGroup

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
        dist.distributed_c10d.default_pg_timeout = PATIENCE
        dist.distributed_c10d.default_pg_nccl_timeout = GPU_PATIENCE
        dist.init_process_group(backend)
        control = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
        return cls(dist.get_rank(), dist.get_world_size(), local_rank, device, control)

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

    def barrier(self) -> None:
        dist.barrier(group=self.control)

    def leave(self) -> None:
        """Together, so that no rank reports success before all have stored their part."""
        self.barrier()
        dist.destroy_process_group()
