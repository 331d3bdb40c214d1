"""Prodigy (Mishchenko and Defazio, 2024), by its authors' package. It finds its own rate, from all weights at once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...job import Job
from ..packs import Partition
from ..state import Scalars, Shard
from .base import Optimizer

SLOTS = {name: f"prodigy_{name}" for name in ("exp_avg", "exp_avg_sq", "s", "p0")}
"""Its moments are scaled by its rate, so they must not pass for Adam's."""
ESTIMATES = ("d", "d_max", "d_numerator")


class Prodigy(Optimizer):
    def __init__(self, job: Job, groups: list[dict[str, Any]]) -> None:
        import prodigyopt

        settings = job.settings
        self.torch_optimizer = prodigyopt.Prodigy(
            groups,
            betas=(settings.adam_beta1, settings.adam_beta2),
            beta3=settings.prodigy_beta3,
            eps=settings.adam_epsilon,
            decouple=settings.prodigy_decouple,
            use_bias_correction=settings.prodigy_use_bias_correction,
            safeguard_warmup=settings.prodigy_safeguard_warmup,
        )

    def allocate(self, masters: list[Partition]) -> None:
        self.masters = masters
        for master in masters:
            self.torch_optimizer.state[master.weights] = {name: torch.zeros_like(master.weights) for name in SLOTS}
            self.torch_optimizer.state[master.weights]["step"] = 0

    def step(self, divisor: Tensor, overflow: Tensor) -> None:
        # The package reads its sums back from the GPU anyway. It fails at the rate of 0 with which a warm-up begins.
        if overflow or not self.torch_optimizer.param_groups[0]["lr"]:
            return
        for master in self.masters:
            assert master.weights.grad is not None
            master.weights.grad.div_(divisor)
            if not self.torch_optimizer.param_groups[0]["k"]:
                self.torch_optimizer.state[master.weights]["p0"].copy_(master.weights)
        self.torch_optimizer.step()

    def shards(self) -> Iterator[Shard]:
        for master in self.masters:
            for name, slot in SLOTS.items():
                yield from master.shards(slot, self.torch_optimizer.state[master.weights][name])

    def scalars(self) -> Scalars:
        group = self.torch_optimizer.param_groups[0]
        return {"updates": group["k"]} | {f"prodigy_{name}": group[name] for name in ESTIMATES}

    def resume(self, scalars: Scalars) -> None:
        if "prodigy_d" in scalars:
            for group in self.torch_optimizer.param_groups:
                group.update({name: scalars[f"prodigy_{name}"] for name in ESTIMATES}, k=scalars["updates"])
