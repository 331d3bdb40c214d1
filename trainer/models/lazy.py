"""Tensors made of rows of stored ones. Converting between layouts only moves bytes, and so needs no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .headers import Shape, TensorFile, TensorInfo


@dataclass(frozen=True)
class LazyTensor:
    shape: Shape
    pieces: tuple[TensorInfo, ...]
    transposed: bool = False
    """The one piece is a matrix to be transposed."""

    @classmethod
    def of(cls, info: TensorInfo) -> Self:
        return cls(info.shape, (info,))

    def chunks(self) -> Iterator[bytes | bytearray]:
        for piece in self.pieces:
            if self.transposed:
                import numpy as np

                yield np.frombuffer(piece.read(), f"u{piece.itemsize}").reshape(piece.shape).T.tobytes()
            else:
                yield from piece.chunks()


def swap_halves(info: TensorInfo) -> tuple[TensorInfo, TensorInfo]:
    rows = info.shape[0]
    return info.rows(rows // 2, rows), info.rows(0, rows // 2)


def write_tensors(
    path: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] = {}, *, weights: bool = True
) -> None:
    """Without `weights`, the file ends after its header."""
    file = TensorFile(path, {name: (made.pieces[0].dtype, made.shape) for name, made in tensors.items()}, metadata)
    if weights:
        for name, made in tensors.items():
            file.write(name, made.chunks())
