"""A forward and backward pass as one CUDA graph. Its thousands of kernels otherwise wait for Python."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Recording:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    output: Tensor


class Graphed:
    """Runs `function` the first time that it sees a batch's shapes, and from then on replays what it did."""

    def __init__(self, function: Callable[[Mapping[str, Tensor]], Tensor]) -> None:
        self._function = function
        self._recordings: dict[tuple[torch.Size, ...], Recording] = {}
        self._stream = torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()  # aspect-ratio buckets take turns in the same memory

    def __call__(self, batch: Mapping[str, Tensor]) -> Tensor:
        shapes = tuple(tensor.shape for tensor in batch.values())
        if recording := self._recordings.get(shapes):
            for name, tensor in batch.items():
                recording.inputs[name].copy_(tensor)
            recording.graph.replay()
            return recording.output.clone()

        inputs = {name: tensor.clone() for name, tensor in batch.items()}
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function(inputs)  # does the work, and lets libraries set themselves up on this stream
        graph = torch.cuda.CUDAGraph()
        # "thread_local": a checkpoint may be leaving the GPU on another thread meanwhile.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            self._recordings[shapes] = Recording(graph, inputs, self._function(inputs))
        return result
