"""The base model's tensors, read piece by piece, so that no rank ever holds a whole network in host memory."""

import re
from collections.abc import Container

import torch
from torch import Tensor

from ..base.errors import BadInput
from . import Model, TensorInfo
from .headers import read_header

DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
TIED = {"encoder.embed_tokens.weight": "shared.weight", "lm_head.weight": "model.embed_tokens.weight"}
MOVED = (
    (r"^model\.language_model\.", "model."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.", ""),
)


def stored_name(name: str, stored: Container[str]) -> str | None:
    """What a component's files call one of its tensors.

    Whether CLIP has a `text_model.` level depends on the version of transformers, a language model may be
    saved with its head and loaded without, and tied weights are stored once. Vision-language models were published
    before transformers moved their parts under `model.`.
    """
    candidates = (name, f"text_model.{name}", name.removeprefix("text_model."), f"model.{name}", TIED.get(name, name))
    earlier = [re.sub(today, published, name) for today, published in MOVED]
    return next((candidate for candidate in (*candidates, *earlier) if candidate in stored), None)


def to_tensor(content: bytearray, dtype: str) -> Tensor:
    return torch.frombuffer(content, dtype=DTYPES[dtype]) if content else torch.empty(0, dtype=DTYPES[dtype])


class BaseWeights:
    """Names are `<component>.<parameter or buffer>`, as the installed libraries call them.

    A LoRA that the run starts from is included, as `<component>.<module>.lora_A.weight` and `lora_B.weight`.
    """

    def __init__(self, model: Model) -> None:
        self._source = model.source
        self._tensors = {component: model.tensors(component) for component in model.spec.networks}
        for name, info in read_header(model.lora.file).tensors.items() if model.lora else ():
            component, _, parameter = name.partition(".")
            self._tensors[component][parameter] = info

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def info(self, name: str) -> TensorInfo:
        if info := self._find(name):
            return info
        raise BadInput(f"The weights of {self._source} lack {name}, which its config calls for. Download it again.")

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Into pinned memory if there is a GPU: torch reuses it, and the driver need not copy it once more."""
        info = self.info(name)
        piece = torch.empty(stop - start, dtype=DTYPES[info.dtype], pin_memory=torch.cuda.is_initialized())
        info.read_into(piece.view(torch.uint8).numpy().data, start, stop)
        return piece

    def tensor(self, name: str) -> Tensor:
        info = self.info(name)
        return to_tensor(info.read(), info.dtype).reshape(info.shape)

    def _find(self, name: str) -> TensorInfo | None:
        component, _, parameter = name.partition(".")
        tensors = self._tensors.get(component, {})
        return tensors.get(stored_name(parameter, tensors) or "")
