"""The safetensors format, without torch: 8 bytes of length, a JSON header, then each tensor's bytes in a row."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

from ..base.errors import BadInput

FLOATS = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
ITEM_SIZES = FLOATS | {
    **{"I64": 8, "I32": 4, "I16": 2, "I8": 1, "U64": 8, "U32": 4, "U16": 2, "U8": 1, "BOOL": 1},
    **{"F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1},
}
LARGEST_HEADER = 100_000_000  # the safetensors library's own limit
LFS_POINTER = b"version https://git-lfs"
CHUNK = 16 << 20

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorInfo:
    shape: Shape
    dtype: str
    """As safetensors spells it: F32, F16, BF16, I64, …"""
    file: Path
    offset: int
    """Of its first byte in the file."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    def rows(self, start: int, stop: int) -> Self:
        offset = self.offset + start * math.prod(self.shape[1:]) * self.itemsize
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=offset)

    def read(self, start: int = 0, stop: int | None = None) -> bytearray:
        """The bytes of the elements `[start, stop)`. Unlike a memory map, this leaves no pages charged to us."""
        stop = self.numel if stop is None else stop
        content = bytearray(max(0, stop - start) * self.itemsize)
        self.read_into(memoryview(content), start, stop)
        return content

    def read_into(self, content: memoryview, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"[{start}, {stop}) is not within a tensor of shape {self.shape}")
        with self.file.open("rb") as stream:
            stream.seek(self.offset + start * self.itemsize)
            if stream.readinto(content) != len(content):
                raise BadInput(f"{self.file} is cut short. Download or copy it again.")

    def chunks(self) -> Iterator[bytearray]:
        step = CHUNK // self.itemsize
        for start in range(0, self.numel, step):
            yield self.read(start, min(start + step, self.numel))


@dataclass(frozen=True)
class Header:
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    file_size: int
    """What the whole file must measure."""


def read_header(file: Path) -> Header:
    """Describe a file from its start alone. `check_complete` tells whether the rest is there."""
    with file.open("rb") as stream:
        return parse_head(file, read_head(stream, str(file)))


def parse_head(file: Path, head: bytes) -> Header:
    try:
        entries = json.loads(head[8:])
        metadata = dict(entries.pop("__metadata__", None) or {})
        tensors = {}
        for name, entry in entries.items():
            start, stop = entry["data_offsets"]
            tensors[name] = TensorInfo(tuple(map(int, entry["shape"])), entry["dtype"], file, len(head) + start)
            if entry["dtype"] not in ITEM_SIZES:
                raise BadInput(f"{file} is quantised ({entry['dtype']}). Use the model's fp32, fp16 or bf16 weights.")
            if start < 0 or not 0 <= stop - start == tensors[name].nbytes:
                raise ValueError(f"the size of {name} does not match its shape")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{file} has a damaged header ({error}). Download or copy it again.") from None
    return Header(tensors, metadata, max((info.offset + info.nbytes for info in tensors.values()), default=len(head)))


def is_safetensors(file: Path) -> bool:
    """Going by its content, since a download does not always keep its name."""
    with file.open("rb") as stream:
        return stream.read(9)[4:] == b"\0\0\0\0{"


def read_head(stream: BinaryIO, label: str) -> bytes:
    """The length and the header, as they are stored."""
    length = stream.read(8)
    size = int.from_bytes(length, "little")
    if len(length) < 8 or size > LARGEST_HEADER:
        raise BadInput(f"{label} {describe_impostor(length + stream.read(256))}")
    header = stream.read(size)
    if len(header) < size:
        raise BadInput(f"{label} is cut short, within its header. Download or copy it again.")
    return length + header


def describe_impostor(start: bytes) -> str:
    """What a file that should hold weights really is, going by its first bytes, and what to do."""
    if start.startswith(LFS_POINTER):
        return "is a git-lfs pointer, not the file itself. Run `git lfs pull` in the model's folder."
    if start.startswith(b"GGUF"):
        return "is a GGUF file, made for inference. Use the model's fp32, fp16 or bf16 weights."
    if start.lstrip().startswith((b"<", b"{")):
        return "is a web page or an error message, saved in place of the weights. Log in and download it again."
    if not start:
        return "is empty. Download or copy it again."
    return "holds no weights in a known format. Download or copy it again."


def check_complete(file: Path) -> None:
    expected, actual = read_header(file).file_size, file.stat().st_size
    if actual < expected:
        raise BadInput(f"{file} is cut short: it has {actual:,} of {expected:,} bytes. Download or copy it again.")


def encode_header(
    tensors: Mapping[str, tuple[str, Shape]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """The start of a file for tensors of these types and shapes, and where in that file each one belongs."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    starts, end = {}, 0
    # Wide types come first, so that every tensor is aligned for readers that map the file.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -ITEM_SIZES[item[1][0]]):
        starts[name], end = end, end + math.prod(shape) * ITEM_SIZES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (starts[name], end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    head = len(header).to_bytes(8, "little") + header
    return head, {name: len(head) + start for name, start in starts.items()}


class TensorFile:
    """A safetensors file whose header is written first, and whose tensors may then come in any order and in pieces."""

    def __init__(self, path: Path, tensors: Mapping[str, tuple[str, Shape]], metadata: Mapping[str, str] = {}) -> None:
        self.path = path
        head, self._offsets = encode_header(tensors, metadata)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(head)

    def write(self, name: str, chunks: Iterable[bytes | bytearray | memoryview]) -> None:
        with self.path.open("r+b") as stream:
            stream.seek(self._offsets[name])
            stream.writelines(chunks)
