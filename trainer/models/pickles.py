"""Read what `torch.save` wrote (.bin, .ckpt, .pt) as plain weights.

Such a file is a zip of raw tensor bytes, and a pickle that says where each tensor lies. That pickle is read with
stand-ins for everything that it names, so nothing is imported or called on its word. torch's `weights_only` loader
would do as much, but the launcher does not import torch, and it rejects the training state in most old checkpoints.
"""

import math
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

from ..base.errors import BadInput
from .headers import TensorInfo, describe_impostor

STORAGES = {
    **{"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"},
    **{"LongStorage": "I64", "IntStorage": "I32", "ShortStorage": "I16", "CharStorage": "I8"},
    **{"ByteStorage": "U8", "BoolStorage": "BOOL"},
}
TRAINING_STATE = re.compile(
    r"(pytorch_lightning|lightning|omegaconf|numpy|argparse|typing|collections|_codecs)\..+"
    r"|(builtins|__builtin__)\.(set|dict|list|int|long)|torch\.(Size|device)"
)
RESAVE = "Use a .safetensors release of the model."


class _Ignored(dict[Any, Any]):
    """Stands in for training state, and swallows what the pickle does to it."""

    def __init__(self, *arguments: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...
    def append(self, item: Any) -> None: ...


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, start, shape, strides, *_: ("tensor", storage, start, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in STORAGES:
                return STORAGES[name]
        if TRAINING_STATE.fullmatch(f"{module}.{name}"):
            return _Ignored
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and code from a model is never run")

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_pickle(file: Path) -> dict[str, TensorInfo]:
    with file.open("rb") as stream:
        start = stream.read(256)
        if start.startswith(b"\x80"):
            raise BadInput(f"{file} is a bare pickle, not an archive as torch 1.6 and later write. {RESAVE}")
        if not start.startswith(b"PK"):
            raise BadInput(f"{file} {describe_impostor(start)}")
        try:
            return _read_archive(stream, file)
        except zipfile.BadZipFile:
            raise BadInput(f"{file} is cut short or damaged. Download or copy it again.") from None
        except (pickle.PickleError, EOFError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise BadInput(f"{file} cannot be read as plain weights: {error}. {RESAVE}") from None


def _read_archive(stream: BinaryIO, file: Path) -> dict[str, TensorInfo]:
    archive = zipfile.ZipFile(stream)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    content = _Reader(archive.open(members["data.pkl"])).load()
    tensors = {}
    for name, value in content.get("state_dict", content).items():
        match value:
            case "tensor", (_, dtype, key, *_), int(start), shape, strides:
                member = members[f"data/{key}"]
                info = TensorInfo(tuple(map(int, shape)), dtype, file, 0)
                if member.compress_type != zipfile.ZIP_STORED or not _is_contiguous(shape, strides):
                    raise ValueError(f"{name} is not stored row by row")
                if start < 0 or (start + info.numel) * info.itemsize > member.file_size:
                    raise ValueError(f"{name} is larger than its storage")
                offset = _data_offset(stream, member) + start * info.itemsize
                tensors[str(name)] = TensorInfo(info.shape, dtype, file, offset)
    return tensors


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(size <= 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _data_offset(stream: BinaryIO, member: zipfile.ZipInfo) -> int:
    """A member's bytes follow its local header, which ends with the lengths of two fields that come after it."""
    stream.seek(member.header_offset + 26)
    lengths = struct.unpack("<HH", stream.read(4))
    return int(stream.tell() + sum(lengths))
