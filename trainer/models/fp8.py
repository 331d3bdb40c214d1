"""Single files with fp8 weights, plain or with one scale for each layer as ComfyUI stores them, read as bf16."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from .headers import FLOATS, TensorInfo

FP8 = ("F8_E4M3", "F8_E5M2")
SCALES = {"scale_weight", "weight_scale"}
"""ComfyUI's earlier and present name for what a layer's weight is multiplied by."""
FOR_INFERENCE = {"scale_input", "input_scale", "comfy_quant"}


@dataclass(frozen=True)
class Widened(TensorInfo):
    """Presents `stored`, times `scale`, as bf16."""

    stored: TensorInfo
    scale: TensorInfo | None

    @classmethod
    def of(cls, stored: TensorInfo, scale: TensorInfo | None) -> Self:
        return cls(stored.shape, "BF16", stored.file, stored.offset, stored, scale)

    def rows(self, start: int, stop: int) -> Self:
        stored = self.stored.rows(start, stop)
        return replace(self, shape=stored.shape, offset=stored.offset, stored=stored)

    def read_into(self, content: memoryview, start: int, stop: int) -> None:
        from .floats import decode, scaled_to_bf16  # numpy is slow to import

        scale = decode(self.scale.read(), self.scale.dtype).item() if self.scale else 1.0
        content[:] = scaled_to_bf16(self.stored.read(start, stop), self.stored.dtype, scale)


def widened(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """A layer that is quantised in any other way is left as it is, for the checks to refuse."""
    result = dict(tensors)
    if not any(info.dtype in FP8 for info in tensors.values()):
        return result
    members: dict[str, set[str]] = defaultdict(set)
    for key in tensors:
        layer, _, member = key.rpartition(".")
        members[layer].add(member)
    for key, info in tensors.items():
        layer, _, member = key.rpartition(".")
        extras = members[layer] - {"weight", "bias", *FOR_INFERENCE} if member == "weight" else set()
        if not extras and info.dtype in FP8 and key not in members:
            result[key] = Widened.of(info, None)
        elif len(extras) == 1 and extras <= SCALES and info.dtype in (*FP8, *FLOATS):
            scale = tensors[f"{layer}.{extras.pop()}"]
            if scale.numel == 1 and scale.dtype in FLOATS:
                result[key] = Widened.of(info, scale)
    return result
