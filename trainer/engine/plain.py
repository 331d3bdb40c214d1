"""ZeRO stage 0: every rank holds everything. No DeepSpeed, and a step that never waits for the GPU."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..job import Job
from ..plan.deepspeed import INITIAL_LOSS_SCALE, LOSS_SCALE_WINDOW
from .base import Engine
from .graphs import Graphed
from .optimizers import build_optimizer
from .packs import Partition
from .state import Scalars
from .units import Assembly
from .world import World


class PlainEngine(Engine):
    def __init__(self, job: Job, world: World, assembly: Assembly) -> None:
        self._flats: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._accumulates = job.settings.gradient_accumulation_steps > 1
        masters: list[Partition] = []
        groups: dict[str, list[Tensor]] = {}
        for unit in assembly.units:
            if "trained" not in unit.packs:
                continue
            flat = unit.get_parameter("trained")
            master = flat.detach() if job.layout.stochastic_rounding else flat.detach().float()
            master.grad = torch.zeros_like(master)
            flat.register_post_accumulate_grad_hook(partial(_collect, self._accumulates, master.grad))
            self._flats.append(flat)
            self._gradients.append(master.grad)
            groups.setdefault(unit.component, []).append(master)
            masters.append(Partition(master, unit.packs["trained"].spans, len(masters) % world.size == world.rank))
        optimizer = build_optimizer(job, world, groups)
        optimizer.allocate(masters)
        super().__init__(job, world, assembly, optimizer, masters)

        self._scales = job.settings.mixed_precision == "fp16"
        self._scale = torch.tensor(INITIAL_LOSS_SCALE if self._scales else 1.0, device=world.device)
        self._steps_at_scale = torch.zeros((), dtype=torch.int32, device=world.device)
        self._passes: Callable[[Mapping[str, Tensor]], Tensor] = self._forward_and_backward
        if job.layout.cuda_graph:
            self._passes = Graphed(self._forward_and_backward)

    def _forward_and_backward(self, batch: Mapping[str, Tensor]) -> Tensor:
        losses = self.assembly(batch)
        (losses[0] * self._scale / (self.settings.gradient_accumulation_steps * self.world.size)).backward()
        return losses.detach()

    def _backward(self, batch: Mapping[str, Tensor], last: bool) -> Tensor:
        return self._passes(batch)

    @torch.no_grad()
    def _update(self) -> Tensor:
        if self.world.size > 1:
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in self._gradients]:
                work.wait()
        norm = torch.stack(torch._foreach_norm(self._gradients, 2, dtype=torch.float32)).norm() / self._scale
        divisor = self._scale
        if limit := self.settings.max_grad_norm:
            divisor = divisor * ((norm + 1e-6) / limit).clamp(min=1)
        overflow = (~norm.isfinite()).float()
        self.optimizer.step(divisor, overflow)
        if self._scales:
            torch._amp_update_scale_(self._scale, self._steps_at_scale, overflow, 2.0, 0.5, LOSS_SCALE_WINDOW)
        if self._accumulates:
            torch._foreach_zero_(self._gradients)
        self._publish()
        return norm

    @torch.no_grad()
    def _publish(self) -> None:
        if self._flats[0].dtype != self.masters[0].weights.dtype:
            torch._foreach_copy_(self._flats, [master.weights for master in self.masters])

    def _loss_scale(self) -> Scalars:
        return {"loss_scale": self._scale.item(), "steps_at_loss_scale": self._steps_at_scale.item()}

    def _set_loss_scale(self, scale: float, steps: int) -> None:
        self._scale.fill_(scale)
        self._steps_at_scale.fill_(steps)


def _collect(accumulates: bool, gradient: Tensor, flat: Tensor) -> None:
    """Take a block's gradient as soon as it is ready, so that the low-precision ones never pile up.

    No method: the collector cannot see through a hook, so one that held its engine would keep it for good.
    """
    assert flat.grad is not None
    if accumulates:
        gradient.add_(flat.grad)
    else:
        gradient.copy_(flat.grad)
    flat.grad = None
