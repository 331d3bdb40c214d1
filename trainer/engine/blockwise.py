"""All weights trained on one small GPU: each unit is updated as its gradient arrives, so no gradient is ever kept.

A streamed block comes to the device with its optimizer state for the backward pass, and both go back afterwards.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..job import Job
from .base import Engine
from .optimizers import build_optimizer
from .optimizers.flat import FlatOptimizer
from .packs import Partition
from .state import Shard
from .streaming import Block
from .units import Assembly, Unit
from .world import World


class _Lent(torch.autograd.Function):
    """Weights whose gradient goes to `update`. As a leaf, each copy would stay on the device until the pass ends."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Tensor, update: Callable[[Tensor], None]) -> Tensor:
        ctx.update = update
        return weights.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.update(gradient)
        return None, None, None


class BlockwiseEngine(Engine):
    optimizer: FlatOptimizer

    def __init__(self, job: Job, world: World, assembly: Assembly) -> None:
        masters = [Partition(flat.detach(), pack.spans) for flat, pack in assembly.flats("trained")]
        optimizer = build_optimizer(job, world, {job.model.denoiser: [master.weights for master in masters]})
        optimizer.allocate(masters)
        super().__init__(job, world, assembly, optimizer, masters)
        self._masters = dict(zip(assembly.units, masters, strict=True))
        self._with_state = {unit: (m.weights, *self.optimizer.state[m]) for unit, m in self._masters.items()}
        self._streamers = {unit.streamer for unit in assembly.units if unit.streamer}
        self._fetched: dict[Unit, Block] = {}
        self._norms: list[Tensor] = []
        self._is_going_back = False
        self._anchor = torch.empty(0, device=world.device, requires_grad=True)
        for unit in assembly.units:
            unit.lend = partial(self._lend, unit)

    def _lend(self, unit: Unit) -> Tensor:
        weights = self._masters[unit].weights
        if unit.streamer and self._is_going_back:
            self._fetched[unit] = unit.streamer.fetch(self._with_state[unit])
            weights = self._fetched[unit][0]
        elif unit.streamer:
            (weights,) = unit.streamer.fetch(unit.encoded)
        if not torch.is_grad_enabled():
            return weights.detach().requires_grad_()  # like a parameter, or torch may round a product differently
        return _Lent.apply(self._anchor, weights, partial(self._update_unit, unit))

    def _update_unit(self, unit: Unit, gradient: Tensor) -> None:
        """The other units' gradients are gone or still to come, so this one is clipped, or skipped, by its own norm."""
        self._norms.append(norm := torch.linalg.vector_norm(gradient, dtype=torch.float32))
        limit = self.settings.max_grad_norm
        divisor = ((norm + 1e-6) / limit).clamp(min=1) if limit else torch.ones_like(norm)
        block = self._fetched.pop(unit) if unit.streamer else self._with_state[unit]
        self.optimizer.step_one(self._masters[unit], block, gradient, divisor, norm.isfinite())
        if unit.streamer:
            unit.streamer.send_back(block, self._with_state[unit])

    def _backward(self, batch: Mapping[str, Tensor], last: bool) -> Tensor:
        losses = self.assembly(batch)
        self._is_going_back, self._norms = True, []
        try:
            losses[0].backward()
        finally:
            self._is_going_back = False
            self._publish()
        return losses.detach()

    def _update(self) -> Tensor:
        norm = torch.stack(self._norms).norm()
        self.optimizer.count_step(norm.isfinite())
        return norm

    def _publish(self) -> None:
        for streamer in self._streamers:
            streamer.settle()

    def shards(self) -> list[Shard]:
        """Some lie in host memory, where nothing else would make a reader wait for the last copies."""
        torch.get_device_module(self.world.device).synchronize()
        return super().shards()
