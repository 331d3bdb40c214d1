"""An output's record: how its run stands, and which job may write there. A stored format, like the manifest."""

import os
import socket
import time
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from ..base.storage.store import Store, read_if_present
from .manifest import Stored

RECORD = ".dreamfleet/run.json"

State = Literal["running", "stopped", "failed", "finished"]


class Holder(Stored):
    token: str
    host: str
    pid: int
    pid_space: str | None
    """Where `pid` means something: one boot of one machine, in one container."""
    seconds: float
    """How long the lease lasts without renewal."""
    renewed_at: float
    stopping: bool = False

    @classmethod
    def this_process(cls, token: str, seconds: float) -> Self:
        return cls(
            token=token,
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=_pid_space(),
            seconds=seconds,
            renewed_at=time.time(),
        )

    def is_known_dead(self) -> bool:
        if self.pid_space is None or self.pid_space != _pid_space():
            return False
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


class Record(Stored):
    format: int = 1
    run: str
    """Tells this run from an earlier one in the same place, whose staged files may still be on some node."""
    state: State
    step: int = 0
    """Of the newest checkpoint, when the last attempt began or ended."""
    first_step: int | None = None
    """Where the last attempt began."""
    cause: str | None = None
    attempt: int = 0
    idle_attempts: int = 0
    """How many attempts in a row, before the last, began at `first_step` too and gained nothing else."""
    progress: dict[str, int] = Field(default_factory=dict)
    """The most class images, previews and cached tensors that any attempt at `first_step` began with."""
    identity: dict[str, Any] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)
    photos: str | None = None
    """A digest of the photos and captions, as in a manifest."""
    inputs: dict[str, str] = Field(default_factory=dict)
    """Digests of the masks, class images, starting LoRA and assistant, likewise."""
    owns: list[str] = Field(default_factory=list)
    """The names in the output that any attempt was free to write."""
    card: str | None = None
    """The SHA-256 of the model card, as the run last wrote it."""
    complete: list[str] = Field(default_factory=list)
    """The versions of the checkpoints that were whole when the run finished, whose manifests `status` need not read."""
    holder: Holder | None = None

    @classmethod
    def decode(cls, content: bytes | None) -> Self | None:
        """A damaged record counts as none: the checkpoints say all that matters."""
        try:
            return cls.model_validate_json(content) if content else None
        except ValidationError:
            return None

    def encode(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def read_record(store: Store) -> Record | None:
    return Record.decode(read_if_present(store, RECORD))


def _pid_space() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()}/{boot}/{Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None
