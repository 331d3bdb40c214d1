"""The number formats that numpy lacks: bf16 and fp8."""

import numpy as np
from numpy.typing import NDArray

from .headers import ITEM_SIZES


def decode(content: bytes | bytearray, dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":  # the upper half of an fp32
        return (np.frombuffer(content, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype == "F8_E5M2":  # the upper half of an fp16
        return (np.frombuffer(content, np.uint8).astype(np.uint16) << 8).view(np.float16).astype(np.float32)
    if dtype == "F8_E4M3":  # an fp16 with one bit of exponent fewer, whose largest code is NaN
        codes = np.frombuffer(content, np.uint8).astype(np.uint16)
        values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 2**8
        return np.where(codes & 0x7F == 0x7F, np.nan, values).astype(np.float32)
    return np.frombuffer(content, f"{dtype[0].lower()}{ITEM_SIZES[dtype]}").astype(np.float32)


def scaled_to_bf16(content: bytearray, dtype: str, scale: float) -> bytes:
    if ITEM_SIZES[dtype] > 1:
        return _to_bf16(decode(content, dtype) * scale).tobytes()
    with np.errstate(invalid="ignore"):  # some codes are NaN
        table = _to_bf16(decode(bytes(range(256)), dtype) * scale)
    return table[np.frombuffer(content, np.uint8)].tobytes()


def _to_bf16(values: NDArray[np.floating]) -> NDArray[np.uint16]:
    """To the nearest, and a tie to the even one."""
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
