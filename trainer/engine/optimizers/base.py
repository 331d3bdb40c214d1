from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from ..packs import Partition
from ..state import Scalars, Shard


class Optimizer(ABC):
    torch_optimizer: torch.optim.Optimizer
    """What DeepSpeed is given. It puts its own partitions in place of the parameters, and calls `step` on each."""
    masters: list[Partition]

    @abstractmethod
    def allocate(self, masters: list[Partition]) -> None:
        """Create the state now rather than at the first step, so that a checkpoint can be read into it."""

    @abstractmethod
    def step(self, divisor: Tensor, overflow: Tensor) -> None:
        """Without DeepSpeed: apply the gradients over `divisor`, unless `overflow` is 1. Both stay on the device."""

    @abstractmethod
    def shards(self) -> Iterator[Shard]: ...

    @abstractmethod
    def scalars(self) -> Scalars:
        """At least `updates`, the number of steps that were not skipped."""

    @abstractmethod
    def resume(self, scalars: Scalars) -> None: ...
