"""The frame for the optimizers that we write in torch operations, because theirs must know where the parameters lie."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...job import Job
from ..kernels import can_compile
from ..packs import Partition
from ..state import Scalars
from ..streaming import Block, pinned_zeros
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
        self.settings, self._device = job.settings, device
        one, zero = torch.ones((), device=device), torch.zeros((), device=device)
        self.torch_optimizer = _Optimizer(groups, lambda: self.step(one, zero))  # DeepSpeed clips and skips by itself

    def allocate(self, masters: list[Partition]) -> None:
        self.masters = masters
        self._by_tensor = {master.weights: master for master in masters}
        self._counts = {master: torch.zeros((), device=self._device) for master in masters}
        self.state = {master: self._new_state(master) for master in masters}

    @torch.no_grad()
    def step(self, divisor: Tensor, overflow: Tensor) -> None:
        applied = overflow == 0
        for group in self.torch_optimizer.param_groups:
            rate = applied * float(group["lr"])
            retained, scale = 1 - rate * group["weight_decay"], 1 / divisor
            for weights in group["params"]:
                master = self._by_tensor[weights]
                count = self._counts[master].add_(applied).clamp(min=1)
                block = (weights.detach(), *self.state[master])
                self._apply(master, block, weights.grad, Update(applied, scale, count, rate, retained))

    @torch.no_grad()
    def step_one(self, master: Partition, block: Block, gradient: Tensor, divisor: Tensor, applied: Tensor) -> None:
        """Update `block`, the weights and the state of `master` or a copy of them. `count_step` ends a step."""
        (group,) = self.torch_optimizer.param_groups
        rate = applied * float(group["lr"])
        update = Update(applied, 1 / divisor, self._counts[master] + 1, rate, 1 - rate * group["weight_decay"])
        self._apply(master, block, gradient, update)

    def count_step(self, applied: Tensor) -> None:
        for count in self._counts.values():
            count.add_(applied)

    def scalars(self) -> Scalars:
        return {"updates": int(self._counts[self.masters[0]])}

    def resume(self, scalars: Scalars) -> None:
        for count in self._counts.values():
            count.fill_(scalars.get("updates", 0))

    def _zeros(self, master: Partition, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Where its weights lie."""
        is_streamed = master.weights.device != self._device
        return pinned_zeros(shape, dtype, self._device) if is_streamed else master.weights.new_zeros(shape, dtype=dtype)

    def _fused(self, update: Callable[..., None]) -> Callable[..., None]:
        if self._device.type != "cuda" or self.settings.compile == "off" or not can_compile(self._device):
            return update
        return compiled(update)

    @abstractmethod
    def _new_state(self, master: Partition) -> Block: ...

    @abstractmethod
    def _apply(self, master: Partition, block: Block, gradient: Tensor, update: Update) -> None: ...


def compiled(update: Callable[..., None]) -> Callable[..., None]:
    """Left to itself, the compiler would draw a row's and a column's random number anew for every element."""
    return torch.compile(update, dynamic=True, options={"fallback_random": True})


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
