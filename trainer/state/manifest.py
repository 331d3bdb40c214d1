"""A checkpoint's manifest: a stored format, described in docs/format.md. Add fields, and change none."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from ..base.errors import BadInput

FORMAT = 1
MANIFEST = "manifest.json"
SHARD_NAME = re.compile(r"shard-\d{5,}-[0-9a-f]{8}\.safetensors")
DIGEST_SIZE = 32


class Damaged(BadInput):
    """A checkpoint is not as it was saved."""


class Stored(BaseModel):
    # Unknown fields are ignored: a later release may add some without a new format.
    model_config = ConfigDict(frozen=True, extra="ignore", ser_json_inf_nan="constants")


class ShardFile(Stored):
    """A safetensors file whose last tensor holds the SHA-256 of each block of all that comes before it."""

    name: Annotated[str, Field(pattern=f"^{SHARD_NAME.pattern}$")]
    size: PositiveInt
    block_size: Annotated[int, Field(gt=0, multiple_of=8)]
    blocks_sha256: str
    """Of that last tensor, and so of the whole file."""

    @property
    def body_size(self) -> int:
        return self.size - DIGEST_SIZE * math.ceil(self.size / (self.block_size + DIGEST_SIZE))


class Piece(NamedTuple):
    """The elements `[start, stop)` of a flattened tensor, in the file of that number."""

    file: int
    start: int
    stop: int


class StoredTensor(Stored):
    shape: tuple[NonNegativeInt, ...]
    dtype: str
    runs: tuple[tuple[NonNegativeInt, PositiveInt, PositiveInt], ...]
    """In the order of the elements, `(first, files, each)`: so many files from `first` on hold `each` elements.

    Engines cut tensors evenly over consecutive ranks, so there are about three runs whatever the world size.
    """

    @classmethod
    def from_pieces(cls, shape: tuple[int, ...], dtype: str, pieces: Iterable[Piece]) -> Self:
        runs: list[tuple[int, int, int]] = []
        end = 0
        for file, start, stop in sorted(pieces, key=lambda piece: piece.start):
            if start != end:
                raise ValueError(f"element {min(start, end)} must have exactly one owner")
            first, files, each = runs[-1] if runs else (0, 0, 0)
            if (file, stop - start) == (first + files, each):
                runs[-1] = first, files + 1, each
            else:
                runs.append((file, 1, stop - start))
            end = stop
        return cls(shape=shape, dtype=dtype, runs=tuple(runs))

    @model_validator(mode="after")
    def _runs_cover_the_shape(self) -> Self:
        if sum(files * each for _, files, each in self.runs) != math.prod(self.shape):
            raise ValueError("the pieces do not add up to the shape")
        return self

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """Those that overlap `[start, stop)`."""
        origin = 0
        for first, files, each in self.runs:
            for index in range(max(0, (start - origin) // each), min(files, -((origin - stop) // each))):
                yield Piece(first + index, origin + index * each, origin + (index + 1) * each)
            origin += files * each


def piece_key(name: str, slot: str, start: int, stop: int) -> str:
    return f"{name}/{slot}[{start}:{stop}]"


class Manifest(Stored):
    format: int = FORMAT
    written_by: str
    run: str | None
    """The id in the output's record."""
    step: NonNegativeInt
    samples: NonNegativeInt
    global_batch_size: PositiveInt
    world_size: PositiveInt
    scalars: dict[str, int | float]
    identity: dict[str, Any]
    photos: str
    """A digest of the photos and captions."""
    triggers: tuple[str, ...] = ()
    """Each subject's trigger phrase, for exports. Older checkpoints have none."""
    inputs: dict[str, str] = Field(default_factory=dict)
    """Digests of the masks, class images and starting LoRA. The first release stored none."""
    settings: dict[str, Any]
    files: tuple[ShardFile, ...]
    tensors: dict[str, dict[str, StoredTensor]]
    """By slot, then by parameter."""

    @model_validator(mode="after")
    def _runs_name_listed_files(self) -> Self:
        runs = (run for slot in self.tensors.values() for tensor in slot.values() for run in tensor.runs)
        if any(first + files > len(self.files) for first, files, _ in runs):
            raise ValueError("a piece is in a file that is not listed")
        return self

    def encode(self) -> bytes:
        fields = json.loads(self.model_dump_json())
        fields["sha256"] = _digest(fields)
        # One line a field: indenting each number of each tensor would triple the size.
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    @classmethod
    def decode(cls, content: bytes, url: str) -> Self:
        try:
            fields = json.loads(content)
            is_newer = fields["format"] > FORMAT
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Damaged(f"{url} is cut short, or is not a manifest") from None
        if is_newer:
            raise BadInput(f"{url} has format {fields['format']}, and this release reads {FORMAT}. Upgrade dreamfleet.")
        if fields.pop("sha256", None) != _digest(fields):
            raise Damaged(f"{url} does not match its hash")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            raise Damaged(f"{url} is not valid at {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
