"""Low-rank adapters: peft's layers, with starting values that are the same however the weights are sharded."""

import math
from collections.abc import Mapping

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from ..base.seeds import derive_seed
from ..config import Settings
from ..job import Job
from ..models.weights import BaseWeights


def add_adapters(network: nn.Module, settings: Settings, layers: list[str]) -> None:
    # An ending may also fit what is no layer: klein's `attn.to_out` is one in single blocks, and a list in double ones.
    endings = tuple(f".{layer}" for layer in layers)
    adaptable = (name for name, module in network.named_modules() if isinstance(module, nn.Linear | nn.Conv2d))
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.lora_alpha or settings.rank,
        lora_dropout=settings.lora_dropout,
        target_modules=[name for name in adaptable if f".{name}".endswith(endings)],
        init_lora_weights=False,
    )
    inject_adapter_in_model(config, network, low_cpu_mem_usage=True)


class StartingWeights:
    """The base model, and adapters that start out with no effect: A is Gaussian and B zero."""

    def __init__(self, job: Job, shapes: Mapping[str, tuple[int, ...]], *, with_lora: bool) -> None:
        """`with_lora`: take the adapters that it has from the LoRA that the run continues."""
        self._base, self._shapes, self._settings, self._with_lora = (
            BaseWeights(job.model),
            shapes,
            job.settings,
            with_lora,
        )

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if ".lora_" not in name or (self._with_lora and name in self._base):
            return self._base.read(name, start, stop)
        if name.endswith(".lora_B.weight"):
            return torch.zeros(stop - start)
        generator = torch.Generator().manual_seed(derive_seed(self._settings.seed, "lora", name))
        return torch.randn(math.prod(self._shapes[name]), generator=generator)[start:stop] / self._settings.rank
