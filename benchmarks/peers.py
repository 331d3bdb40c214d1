"""What other trainers are lent: random weights and a clock. It imports only torch, as each has its own libraries."""

import contextlib
import math
import runpy
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class _Enough(BaseException):
    pass


class Clock:
    """Runs a script, whose steps each end in `tick`, and stops it after `steps` of them."""

    def __init__(self, steps: float = math.inf) -> None:
        self.steps, self.ends = steps, [time.perf_counter()]

    def tick(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise RuntimeError("the loss is not finite")
        self.ends.append(time.perf_counter())
        if len(self.ends) > self.steps:
            raise _Enough

    def run(self, script: Path, flags: list[str]) -> dict[str, Any]:
        sys.argv = [str(script), *flags]
        with contextlib.suppress(_Enough):
            runpy.run_path(str(script), run_name="__main__")
        return {"step_seconds": [end - start for start, end in pairwise(self.ends)]}


def drawn(name: str, shape: tuple[int, ...], count: int) -> Tensor:
    """So many values of a weight like those of `architectures.write`, drawn on the GPU."""
    values = torch.empty(count, dtype=torch.bfloat16, device=DEVICE)
    if sum(side > 1 for side in shape) > 1:
        return values.normal_(std=0.5 * math.prod(shape[1:]) ** -0.5)
    return values.fill_(not name.endswith("bias"))


def randomised(network: nn.Module, dtype: torch.dtype, kept_on: str = DEVICE) -> nn.Module:
    """Give a network on the meta device such weights."""
    for layer in network.modules():
        for name, like in list(layer.named_parameters(recurse=False)):
            weight = drawn(name, like.shape, like.numel()).view(like.shape)
            setattr(layer, name, nn.Parameter(weight.to(dtype).to(kept_on)))
    return network
