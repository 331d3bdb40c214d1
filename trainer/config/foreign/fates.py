"""What can become of another tool's flag."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Renamed:
    to: str
    value: Any = None
    """What a switch sets `to` to. Other flags pass their own value on."""
    words: tuple[tuple[str, str], ...] = ()
    """The only values taken, each with ours, if the two flags differ in that too."""
    unless: tuple[str, ...] = ()
    """Values that stand for leaving the flag out."""
    prefix: str = ""
    """Goes before the value."""

    @property
    def switch(self) -> bool:
        return self.value is not None


@dataclass(frozen=True)
class Ignored:
    why: str
    switch: bool = False


@dataclass(frozen=True)
class Refused:
    why: str
    switch: bool = False
    unless: tuple[str, ...] = ()
    """Values that ask for what happens anyway."""


@dataclass(frozen=True)
class Combined:
    """Kept under its own name until all sources are read, because what it means depends on other flags."""

    into: str
    switch: bool = False


Fate = Renamed | Combined | Ignored | Refused

CACHED = "latents and text embeddings are always cached, and the frozen encoders then leave the GPU"
SECRET = "credentials are never settings, because settings are logged and stored"
