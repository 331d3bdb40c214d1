"""One device playing rank 0 of many: the memory and the arithmetic are true, and the network takes no time."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainer.engine.world import World

T = TypeVar("T")


class Alone(World):
    """A world whose other ranks have nothing to say."""

    def any(self, *flags: bool) -> list[bool]:
        return list(flags)

    def gather(self, item: T) -> list[T]:
        return [item]

    def barrier(self) -> None:
        pass


def pretend(ranks: int) -> Alone:
    """Collectives fill their outputs with this rank's own data, so that the step runs on plausible numbers."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())

    def gather(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        output_tensor.view(ranks, -1)[1:].copy_(input_tensor.view(1, -1))
        output_tensor.view(ranks, -1)[0].copy_(input_tensor.view(-1))
        return dist.all_reduce(torch.zeros(()), async_op=async_op)

    def scatter(output: Tensor, input: Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> Any:
        output.view(-1).copy_(input.view(ranks, -1)[0])
        return dist.all_reduce(torch.zeros(()), async_op=async_op)

    dist.all_gather_into_tensor = dist.all_gather_single = gather
    dist.reduce_scatter_tensor = dist.reduce_scatter_single = scatter
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return Alone(0, ranks, 0, device, dist.group.WORLD, dist.group.WORLD)
