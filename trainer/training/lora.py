"""Low-rank adapters: peft's layers, with starting values that are the same however the weights are sharded."""

import math
from collections.abc import Mapping

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from ..config import Settings
from ..engine.state import Weights
from ..seeds import derive_seed


def add_adapters(network: nn.Module, settings: Settings, *, is_denoiser: bool) -> None:
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.lora_alpha or settings.rank,
        lora_dropout=settings.lora_dropout,
        target_modules=settings.adapted_layers(is_denoiser=is_denoiser),
        init_lora_weights=False,
    )
    inject_adapter_in_model(config, network, low_cpu_mem_usage=True)


class WithFreshAdapters:
    """The base model's weights, and adapters that start out with no effect: A is Gaussian and B zero."""

    def __init__(self, base: Weights, shapes: Mapping[str, tuple[int, ...]], settings: Settings) -> None:
        self._base, self._shapes, self._settings = base, shapes, settings

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name.endswith(".lora_B.weight"):
            return torch.zeros(stop - start)
        if name.endswith(".lora_A.weight"):
            generator = torch.Generator().manual_seed(derive_seed(self._settings.seed, "lora", name))
            return torch.randn(math.prod(self._shapes[name]), generator=generator)[start:stop] / self._settings.rank
        return self._base.read(name, start, stop)
