"""A pass through a network as one CUDA graph. Its thousands of kernels otherwise wait for Python."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
"""They never run at once, so buckets and previews all take turns in the same memory."""


@dataclass(frozen=True)
class Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    output: Any


class Graphed:
    """Runs `function` the first time that it sees arguments of some shapes, and from then on replays what it did."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._recordings: dict[Hashable, Recording] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, _ = tree_flatten((args, kwargs))
        key = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if recording := self._recordings.get(key):
            for recorded, leaf in zip(recording.inputs, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    recorded.copy_(leaf)
            recording.graph.replay()
            return tree_map_only(Tensor, Tensor.clone, recording.output)

        args, kwargs = tree_map_only(Tensor, lambda leaf: leaf.to("cuda", copy=True), (args, kwargs))
        inputs, _ = tree_flatten((args, kwargs))
        _stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(_stream()):
            result = self._function(*args, **kwargs)  # does the work, and lets libraries set themselves up here
        graph, neighbour = torch.cuda.CUDAGraph(), next(iter(_graphs), None)
        pool = neighbour.pool() if neighbour else None
        # "thread_local": a checkpoint may be leaving the GPU on another thread meanwhile.
        with torch.cuda.graph(graph, pool, _stream(), capture_error_mode="thread_local"):
            self._recordings[key] = Recording(graph, inputs, self._function(*args, **kwargs))
        _graphs.add(graph)
        return result


@cache
def _stream() -> torch.cuda.Stream:
    """One for all graphs, since a block of memory serves only the stream that first had it."""
    return torch.cuda.Stream()
