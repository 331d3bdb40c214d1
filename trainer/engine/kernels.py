"""Which kernels a step runs on: the attention that is fast and correct, and compiled blocks."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from .units import Unit

log = logging.getLogger(__name__)

_attention = F.scaled_dot_product_attention


class _UniformGradient(torch.autograd.Function):
    """Hands attention its gradient in one memory layout, whatever followed it in the forward pass.

    cuDNN's backward pass, the fastest on Hopper, reuses the plan of the first call with the same queries, keys and
    values. Flux's two kinds of block deliver differently strided gradients, which it then reads out of bounds.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.transpose(1, 2).contiguous().transpose(1, 2)


def _safe_attention(*args: Any, **kwargs: Any) -> Tensor:
    output = _attention(*args, **kwargs)
    return _UniformGradient.apply(output) if output.requires_grad else output


def choose_kernels(cache_dir: Path, allow_tf32: bool) -> None:
    F.scaled_dot_product_attention = _safe_attention
    torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    # Importing torch's compiler fills in this variable, with a folder under /tmp that a restart may not find again.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir / "inductor")
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir / "triton"))


@cache
def can_compile(device: torch.device) -> bool:
    """Try it on a toy: it takes a C compiler, Python's headers and a GPU that Triton knows."""
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.ones(8, device=device))
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        log.warning("torch.compile cannot run here, so training goes on without it, more slowly: %s", reason)
        return False
    # A block is compiled anew for each shape that it meets: every level of a UNet, every aspect-ratio bucket.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    return True


def compile_blocks(blocks: Sequence[Unit]) -> None:
    """Blocks of one kind share one compiled graph, so sixty compile in the time of two.

    The first of a kind stays as it is. Its inputs have other strides or need no gradient, and a graph of its own would
    take longer to compile than it could save.
    """
    seen: Counter[type] = Counter()
    for unit in blocks:
        if seen[unit.kind]:
            unit.training_forward = torch.compile(unit.plain_forward, dynamic=False)
        seen[unit.kind] += 1
