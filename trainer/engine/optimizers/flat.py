"""The frame for the optimizers that we write in torch operations, because theirs must know where the parameters lie."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...job import Job
from ..packs import Partition
from ..state import Scalars
from .base import Optimizer

DITHER = 1 << 16
"""The steps of fp32 within one of bf16."""


@dataclass(frozen=True)
class Update:
    """One step's constants, as tensors on the device. A step that is skipped changes nothing by their values alone."""

    applied: Tensor
    gradient_scale: Tensor
    count: Tensor
    """Updates so far, this one included."""
    rate: Tensor
    retained: Tensor
    """The share of a weight that weight decay leaves."""

    def gradient(self, raw: Tensor) -> Tensor:
        return torch.where(self.applied, raw.float() * self.gradient_scale, 0)

    def mixing(self, share: Tensor | float) -> Tensor:
        """The share of a running mean that this step replaces."""
        return self.applied * share


class _Optimizer(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], apply: Callable[[], None]) -> None:
        super().__init__(groups, {})
        self._apply = apply

    def step(self, closure: Any = None) -> Any:
        self._apply()


class FlatOptimizer(Optimizer):
    def __init__(self, job: Job, groups: list[dict[str, Any]], device: torch.device) -> None:
        self.settings = job.settings
        one, zero = torch.ones((), device=device), torch.zeros((), device=device)
        self.torch_optimizer = _Optimizer(groups, lambda: self.step(one, zero))  # DeepSpeed clips and skips by itself

    def allocate(self, masters: list[Partition]) -> None:
        self.masters = masters
        self._by_tensor = {master.weights: master for master in masters}
        self._counts = {master: master.weights.new_zeros((), dtype=torch.float32) for master in masters}

    @torch.no_grad()
    def step(self, divisor: Tensor, overflow: Tensor) -> None:
        applied = overflow == 0
        for group in self.torch_optimizer.param_groups:
            rate = applied * float(group["lr"])
            retained, scale = 1 - rate * group["weight_decay"], 1 / divisor
            for weights in group["params"]:
                master = self._by_tensor[weights]
                count = self._counts[master].add_(applied).clamp(min=1)
                self._apply(master, weights.grad, Update(applied, scale, count, rate, retained))

    def scalars(self) -> Scalars:
        return {"updates": int(self._counts[self.masters[0]])}

    def resume(self, scalars: Scalars) -> None:
        for count in self._counts.values():
            count.fill_(scalars.get("updates", 0))

    @abstractmethod
    def _apply(self, master: Partition, gradient: Tensor, update: Update) -> None: ...


def store(weights: Tensor, values: Tensor) -> None:
    """Write fp32 values. Into bf16 they round up with the probability that keeps their expected value."""
    if weights.dtype == torch.bfloat16:
        values = ((values.view(torch.int32) + dither(values)) & -DITHER).view(torch.float32)
    weights.copy_(values)


def dither(like: Tensor) -> Tensor:
    """Random integers below `DITHER`, from one draw for each row and one for each column.

    Each is uniform and any two are independent, so rounding by them has the mean and the variance that it would have
    with a draw for every element. That many draws would cost more than all the rest of an update.
    """
    rows, columns = (
        torch.randint(DITHER, shape, dtype=torch.int32, device=like.device)
        for shape in ((*like.shape[:-1], 1), like.shape[-1:])
    )
    return rows ^ columns
