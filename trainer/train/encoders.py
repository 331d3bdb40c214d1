"""Frozen text encoders on the device: all that is used of one, or a layer at a time where that would not fit."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ..engine.state import WEIGHT, Shard, fill
from ..models import Model
from ..models.loading import build_empty
from ..models.weights import BaseWeights

T = TypeVar("T")
R = TypeVar("R")


class _Absent(Exception):
    """A call has come as far as a layer whose weights are not on the device."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer


class Encoder:
    def __init__(
        self,
        model: Model,
        name: str,
        dtype: torch.dtype,
        device: torch.device,
        part: Callable[[Any], Any] = lambda whole: whole,
    ) -> None:
        """Reads no weight yet."""
        whole: Any = build_empty(model, name)
        self.module = part(whole).requires_grad_(False).eval()
        self._weights, self._device = BaseWeights(model), device
        # As their own loaders do. T5's would overflow in fp16.
        in_fp32 = set(whole._keep_in_fp32_modules or ()) if dtype == torch.float16 or name == model.denoiser else set()
        prefix = next(path for path, module in whole.named_modules() if module is self.module)
        self._names: dict[int, str] = {}
        for key, parameter in self.module.named_parameters(prefix):
            self._names[id(parameter)] = f"{name}.{key}"
            _move(parameter, "meta", torch.float32 if in_fp32 & set(key.split(".")) else dtype)

    @property
    def unread(self) -> int:
        """The bytes that `whole` would bring to the device."""
        return sum(parameter.nbytes for parameter in self.module.parameters() if parameter.is_meta)

    def whole(self) -> Any:
        self._read(self.module.parameters())
        return self.module.to(self._device)

    def _read(self, parameters: Iterable[nn.Parameter]) -> None:
        """Straight to the device. transformers would hold all of it on the host, once for each of a node's ranks."""
        shards = []
        for parameter in filter(lambda each: each.is_meta, parameters):
            _move(parameter, self._device)
            shards.append(Shard(self._names[id(parameter)], WEIGHT, tuple(parameter.shape), 0, parameter.view(-1)))
        fill(shards, self._weights)

    def layer_by_layer(self, compute: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`compute`, which calls `module`, of each item. Every layer is read once for them all.

        A call ends at the first layer that is absent. Once that is read the call is made again, and the layers before
        it repeat their answers. So the model's own code runs, and gives just what it gives when it is whole.
        """
        layers = _layers(self.module)
        present: nn.Module | None = None
        answers: list[dict[nn.Module, Any]] = [{} for _ in items]
        results: dict[int, R] = {}

        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if layer not in answers[index]:
                if layer is not present:
                    raise _Absent(layer)
                answers[index][layer] = type(layer).forward(layer, *args, **kwargs)
            return answers[index][layer]

        for layer in layers:
            layer.forward = partial(forward, layer)
        self._read_all_but(layers)
        while True:
            wanted = None
            for index, item in enumerate(items):
                try:
                    results[index] = results[index] if index in results else compute(item)
                    answers[index].clear()
                except _Absent as absent:
                    wanted = absent.layer
            for parameter in present.parameters() if present else ():
                _move(parameter, "meta")
            if (present := wanted) is None:
                break
            self._read(present.parameters())
        for layer in layers:
            del layer.forward
        return [results[index] for index in range(len(items))]

    def _read_all_but(self, layers: Sequence[nn.Module]) -> None:
        inside = {id(parameter) for layer in layers for parameter in layer.parameters()}
        self._read(each for each in self.module.parameters() if id(each) not in inside)
        for buffer in self.module.buffers():
            buffer.data = buffer.to(self._device)


def _layers(module: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in _layers(child)]


def _move(parameter: nn.Parameter, device: torch.device | str, dtype: torch.dtype | None = None) -> None:
    """Without its values, and in place, so that tied weights stay tied."""
    values = torch.empty_like(parameter, dtype=dtype, device=device)
    torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))
