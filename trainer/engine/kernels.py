"""Which kernels a step runs on: the attention that is fast and correct, and compiled blocks."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.utils._triton import has_triton

from .quantised import decode_in_one_pass
from .recompute import compile_recomputed
from .units import Unit

log = logging.getLogger(__name__)

Forward = Callable[..., Any]
STREAMS = {"hidden_states", "encoder_hidden_states"}
"""Picture and text, which a transformer hands from block to block under these names. A UNet does not."""

_attention = F.scaled_dot_product_attention


class _UniformGradient(torch.autograd.Function):
    """Hands attention its gradient in one memory layout, whatever followed it in the forward pass.

    cuDNN's backward pass, the fastest on Hopper, reuses the plan of the first call with the same queries, keys and
    values. Double and single blocks deliver differently strided gradients, which it then reads out of bounds.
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
def can_fuse(device: torch.device) -> bool:
    """Whether Triton's kernels run. Its driver is built on first use, which takes a C compiler and Python's headers."""
    if device.type != "cuda":
        return False
    try:
        return has_triton() and bool(import_module("triton").runtime.driver.active.get_current_target())
    except Exception as error:
        log.warning("Triton cannot run here, so the blocks are not fused, and slower: %s", _first_line(error))
        return False


@cache
def can_compile(device: torch.device) -> bool:
    """Try it on a toy: it takes a C compiler, Python's headers and a GPU that Triton knows."""
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.ones(8, device=device))
    except Exception as error:
        log.warning(
            "torch.compile cannot run here, so training goes on without it, more slowly: %s", _first_line(error)
        )
        return False
    # A block is compiled anew for each shape that it meets: every level of a UNet, every aspect-ratio bucket.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    return True


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def compile_blocks(blocks: Sequence[Unit]) -> None:
    """Blocks of one kind share one compiled graph, so sixty compile in the time of two, if their inputs are alike."""
    recomputes = any(unit.recompute for unit in blocks)
    compiled = compile_recomputed if recomputes else partial(torch.compile, dynamic=False)
    for unit in blocks:
        unit.training_forward = compiled(_with_separate_outputs(unit.plain_forward))
        if "quantised" in unit.packs:
            unit.decode = partial(decode_in_one_pass, unit.codec)
    if first := next((unit for unit in blocks if "trained" in unit.packs), None):
        first.training_forward = _with_inputs_as_from_a_block(first.training_forward)


@contextmanager
def compiled_inference(blocks: Sequence[Unit]) -> Iterator[None]:
    """Calls with no gradient are compiled apart, which a picture's many passes repay and a single loss does not."""
    for unit in blocks:
        unit.inference_forward = unit.training_forward
    try:
        yield
    finally:
        for unit in blocks:
            unit.inference_forward = unit.plain_forward


def _with_separate_outputs(forward: Forward) -> Forward:
    """Text and picture may be slices of one tensor, whose gradient autograd would put together outside the graph."""

    def separated(*args: Any, **kwargs: Any) -> Any:
        outputs = forward(*args, **kwargs)
        if type(outputs) is not tuple:
            return outputs
        return tuple(None if each is None else each.clone(memory_format=torch.contiguous_format) for each in outputs)

    return separated


def _with_inputs_as_from_a_block(forward: Forward) -> Forward:
    """Under a LoRA nothing needs their gradient, but computing it takes less time than compiling another graph."""

    def first(*args: Any, **kwargs: Any) -> Any:
        for name in STREAMS if kwargs.keys() >= STREAMS and torch.is_grad_enabled() else ():
            tokens = kwargs[name].contiguous()
            kwargs[name] = tokens if tokens.requires_grad else tokens.detach().requires_grad_()
        return forward(*args, **kwargs)

    return first
