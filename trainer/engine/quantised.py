"""Frozen matrices stored in 8 or 4 bits, with a scale for each row of values, and decoded for the length of a call.

Without a scale, small weights fall below a format's range. torchao and bitsandbytes quantise layer by layer, whereas a
unit decodes its whole flat pack at once, so these are plain operations that the compiler makes one kernel of.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..job import CodecName
from .packs import ALIGNMENT, Pack, Partition
from .state import WEIGHT, Weights, fill

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
LEAST_EXPONENT = -24
"""Of a scale that fp16 can hold."""
ROWS_AT_ONCE = 2**16

Encoded = tuple[Tensor, ...]
"""Codes, scales, and whatever else decoding needs on the device."""


@dataclass(frozen=True)
class Codec:
    row: int
    """So many values share a scale. It divides the packs' alignment, so no row holds two parameters."""
    encode_rows: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Gives codes, and scales in the dtype of the rows."""
    decode: Callable[..., Tensor]
    tables: Callable[[Tensor], Encoded] = lambda like: ()

    def encode(self, flat: Tensor) -> Encoded:
        """Piece by piece into tensors made beforehand, so that loading leaves no gaps in the device's memory."""
        rows = flat.view(-1, self.row)
        codes, scales = (each.new_empty(len(rows), each.shape[1]) for each in self.encode_rows(rows[:1]))
        for start in range(0, len(rows), ROWS_AT_ONCE):
            piece = slice(start, start + ROWS_AT_ONCE)
            codes[piece], scales[piece] = self.encode_rows(rows[piece])
        return codes, scales, *self.tables(flat)

    def load(self, pack: Pack, weights: Weights, dtype: torch.dtype, device: torch.device) -> Encoded:
        """Only this one pack is ever on the device in `dtype`."""
        flat = torch.zeros(pack.numel, dtype=dtype, device=device)
        fill(Partition(flat, pack.spans).shards(WEIGHT, flat), weights)
        return self.encode(flat)


def _largest(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True)


def _encode_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A scale is a power of two, so applying it rounds nothing."""
    scales = (_largest(rows).float() / LARGEST).log2().ceil().clamp(min=LEAST_EXPONENT).exp2().to(rows.dtype)
    return (rows.float() / scales).to(FP8), scales


def _encode_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """fp16's least step is added to a scale, so that a tiny one is not rounded far down, or to zero."""
    scales = (_largest(rows).float() / 127 + 2.0**LEAST_EXPONENT).to(rows.dtype)
    return (rows.float() / scales).round().clamp(-127, 127).to(torch.int8), scales


def _decode_bytes(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.to(scales.dtype).mul_(scales).view(-1)


def _decode_fp8_from_bits(bits: Tensor, scales: Tensor) -> Tensor:
    """In fp16's places, the sign, exponent and fraction of any finite code stand for exactly a 256th of its value."""
    halves = (bits.to(torch.int16) << 7) & ~(1 << 14)  # widening has copied the sign into that bit too
    return _decode_bytes(halves.view(torch.float16) * 256, scales)


def nf4_levels() -> Tensor:
    """QLoRA's NormalFloat: evenly spaced quantiles of a normal distribution, seven below zero and eight above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.linspace(0.5, outermost, count + 1, dtype=torch.float64) for count in (7, 8))
    levels = torch.cat([-torch.special.ndtri(below[1:]).flip(0), torch.special.ndtri(above)])
    return levels / levels[-1]


def _encode_nf4(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales, levels = _largest(rows), nf4_levels().to(rows).float()
    shares = (rows.float() / scales).nan_to_num()
    nearest = torch.bucketize(shares, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8)
    return nearest[:, 0::2] * 16 + nearest[:, 1::2], scales


def _nf4_pairs(like: Tensor) -> Encoded:
    """The two levels that each byte stands for."""
    levels = nf4_levels().to(like)
    return (torch.cartesian_prod(levels, levels),)


def _decode_nf4(codes: Tensor, scales: Tensor, pairs: Tensor) -> Tensor:
    return pairs.index_select(0, codes.view(-1).int()).view(len(scales), -1).mul_(scales).view(-1)


CODECS: dict[CodecName, Codec] = {
    "fp8": Codec(ALIGNMENT, _encode_fp8, _decode_bytes),
    "int8": Codec(ALIGNMENT, _encode_int8, _decode_bytes),
    "nf4": Codec(64, _encode_nf4, _decode_nf4, _nf4_pairs),
}


def decode_in_one_pass(codec: Codec, codes: Tensor, *rest: Tensor) -> Tensor:
    """Before Ada, Triton refuses even a pointer to fp8, and torch 2.11's compiler gives it one all the same."""
    if codes.dtype == FP8 and _is_before_ada(codes.device):
        return _compiled(_decode_fp8_from_bits)(codes.view(torch.int8), *rest)
    return _compiled(codec.decode)(codes, *rest)


@cache
def _is_before_ada(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)


@cache
def _compiled(decode: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(decode, dynamic=False)
