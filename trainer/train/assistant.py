"""A frozen LoRA that takes part in training and in nothing else.

It lies in buffers, which no engine shards, saves or exports. Switching it off changes only their values, so compiled
blocks and CUDA graphs serve for both.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.lora import Adapter


class Assisted(nn.Module):
    """Around the layer and not hooked to it, so that a fast path that reads a layer's weights cannot leave it out."""

    down: Tensor
    up: Tensor
    strength: Tensor

    def __init__(self, layer: nn.Module, adapter: Adapter, dtype: torch.dtype) -> None:
        super().__init__()
        self.default = layer  # a level that `logical_name` drops, as it does peft's
        values: dict[str, Any] = {"down": adapter.down, "up": adapter.up * adapter.scale, "strength": 1}
        for name, value in values.items():
            self.register_buffer(name, torch.tensor(value, dtype=dtype), persistent=False)

    @property
    def weight(self) -> Any:
        """Some models ask a layer for its precision."""
        return self.default.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.default(tokens) + F.linear(F.linear(tokens, self.down) * self.strength, self.up)


def add_assistant(denoiser: nn.Module, adapters: Mapping[str, Adapter], dtype: torch.dtype) -> list[Assisted]:
    layers = {path: Assisted(denoiser.get_submodule(path), adapter, dtype) for path, adapter in adapters.items()}
    for path, layer in layers.items():
        denoiser.set_submodule(path, layer)
    return list(layers.values())


@contextmanager
def switched_off(layers: Sequence[Assisted]) -> Iterator[None]:
    for layer in layers:
        layer.strength.fill_(0)
    try:
        yield
    finally:
        for layer in layers:
            layer.strength.fill_(1)
