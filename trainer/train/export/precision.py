"""Tensors as the bytes of an exported file."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...base.errors import Failure
from ...config import Settings
from ...models import TensorInfo
from ...models.headers import FLOATS
from ...models.weights import DTYPES, to_tensor

SPELLINGS = {"fp32": "F32", "bf16": "BF16", "fp16": "F16"}


def export_dtype(settings: Settings, stored: str) -> str:
    """The type in which to export what the base model keeps as `stored`."""
    return SPELLINGS[settings.export_dtype] if settings.export_dtype and stored in FLOATS else stored


def encode(name: str, tensor: Tensor, dtype: str) -> memoryview:
    rounded = tensor.detach().to(DTYPES[dtype]).reshape(-1)
    if not _is_finite(rounded):
        if _is_finite(tensor):
            raise Failure(f"{name} is too large for fp16. Export with --export_dtype bf16 or fp32.")
        raise Failure(f"{name} is not finite: training has diverged. Export an earlier checkpoint, or lower the rate.")
    return rounded.cpu().contiguous().view(torch.uint8).numpy().data


def _is_finite(tensor: Tensor) -> bool:
    """In one pass, and with no temporary of the tensor's size: a NaN spreads to both extremes."""
    return not tensor.numel() or all(map(math.isfinite, tensor.detach().aminmax()))


def recode(name: str, info: TensorInfo, dtype: str) -> Iterator[bytearray | memoryview]:
    for chunk in info.chunks():
        yield chunk if dtype == info.dtype else encode(name, to_tensor(chunk, info.dtype), dtype)
