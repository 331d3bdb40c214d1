"""AdamW in fp32, by the fastest kernel that needs no compiling: DeepSpeed's if prebuilt, else torch's fused one."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...job import Job
from ..ops import is_prebuilt
from ..packs import Partition
from ..state import Scalars, Shard
from ..world import World
from .base import Optimizer

log = logging.getLogger(__name__)

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW(Optimizer):
    def __init__(self, job: Job, world: World, groups: list[dict[str, Any]]) -> None:
        settings, layout = job.settings, job.layout
        options: dict[str, Any] = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
        on_host = layout.offload_optimizer or world.device.type == "cpu"
        if layout.zero_stage and is_prebuilt("cpu_adam" if on_host else "fused_adam"):
            from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

            self.torch_optimizer = (DeepSpeedCPUAdam if on_host else FusedAdam)(groups, **options)
            log.info("Optimizer: DeepSpeed's prebuilt %s", type(self.torch_optimizer).__name__)
        else:
            self.torch_optimizer = torch.optim.AdamW(groups, fused=True, **options)

    def allocate(self, masters: list[Partition]) -> None:
        self.masters = masters
        for master in masters:
            self.torch_optimizer.state[master.weights] = {name: torch.zeros_like(master.weights) for name in MOMENTS}
        self.resume({"updates": 0})

    def step(self, divisor: Tensor, overflow: Tensor) -> None:
        vars(self.torch_optimizer).update(grad_scale=divisor, found_inf=overflow)  # as torch's GradScaler passes them
        self.torch_optimizer.step()

    def shards(self) -> Iterator[Shard]:
        for master in self.masters:
            for name in MOMENTS:
                yield from master.shards(name, self.torch_optimizer.state[master.weights][name])

    def scalars(self) -> Scalars:
        return {"updates": int(self.torch_optimizer.state[self.masters[0].weights]["step"])}

    def resume(self, scalars: Scalars) -> None:
        updates = int(scalars.get("updates", 0))
        counts_in_tensors = isinstance(self.torch_optimizer, torch.optim.AdamW)
        for master in self.masters:
            count = master.weights.new_full((), updates, dtype=torch.float32) if counts_in_tensors else updates
            self.torch_optimizer.state[master.weights]["step"] = count
