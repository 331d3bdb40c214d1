"""How a worker, a node or the whole job ended, and which of several endings caused the others."""

import re
import traceback
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any, Self

from ..base.errors import BadInput, Exit, Failure, Stopped

CONTINUE = "Run the same command again to continue."
BROKEN_COLLECTIVE = re.compile(
    r"Connection (closed|reset) by|Connection was likely closed|Broken pipe|Socket closed|ncclRemoteError"
    r"|remote process exited|Failed to recv"
)


class Kind(IntEnum):
    """In the order in which they explain each other: the first kind present is the job's cause."""

    BAD_INPUT = 0
    FAILED = 1
    LOST = 2
    """A node or a worker fell silent."""
    INTERRUPTED = 3
    """Stopped on one side only, so that the others cannot go on, nor save."""
    STOPPED = 4
    """All ranks agreed to stop."""
    BYSTANDER = 5
    """Ended by what happened elsewhere, often through a broken collective."""
    FINISHED = 6


CODES = {Kind.BAD_INPUT: Exit.BAD_INPUT, Kind.FAILED: Exit.FAILED, Kind.FINISHED: Exit.FINISHED}


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    message: str = ""
    details: str = ""
    """A traceback."""
    origin: str = ""
    """The node, once the outcome has left it."""

    @classmethod
    def of(cls, error: BaseException | None, who: str = "The launcher") -> Self:
        if error is None:
            return cls(Kind.FINISHED)
        if isinstance(error, Failure):
            kinds = {Exit.BAD_INPUT: Kind.BAD_INPUT, Exit.STOPPED: Kind.STOPPED}
            return cls(kinds.get(error.exit_code, Kind.FAILED), str(error))
        details = "".join(traceback.format_exception(error))[-20_000:]
        headline = str(error).strip().partition("\n")[0][:500].rstrip(".")
        summary = ": ".join(filter(None, (type(error).__name__, headline)))
        if isinstance(error, RuntimeError) and BROKEN_COLLECTIVE.search(str(error)):
            return cls(Kind.BYSTANDER, f"{who} lost its connection to another rank ({summary}). {CONTINUE}", details)
        if type(error).__name__ == "OutOfMemoryError":
            advice = "Set a lower --gpu_memory or --train_batch_size, add --gradient_checkpointing, or use more GPUs."
            return cls(Kind.FAILED, f"{who} ran out of GPU memory. {advice}", details)
        return cls(Kind.FAILED, f"{who} crashed: {summary}. Its traceback is above, in that node's log.", details)

    @classmethod
    def load(cls, fields: dict[str, Any]) -> Self:
        return cls(Kind(fields["kind"]), str(fields["message"]), str(fields["details"]), str(fields["origin"]))

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def code(self) -> Exit:
        return CODES.get(self.kind, Exit.STOPPED)

    @property
    def is_orderly(self) -> bool:
        """Whether the other ranks will end by themselves, and must be left to finish their uploads."""
        return self.kind in (Kind.FINISHED, Kind.STOPPED)

    @property
    def text(self) -> str:
        return f"On {self.origin}: {self.message}" if self.origin else self.message

    def error(self) -> Failure | None:
        if self.kind is Kind.FINISHED:
            return None
        return {Exit.BAD_INPUT: BadInput, Exit.STOPPED: Stopped}.get(self.code, Failure)(self.text)


class Ended(Exception):
    """Carries an outcome up through the launcher."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.message)
        self.outcome = outcome


def cause_among(outcomes: Iterable[Outcome]) -> Outcome:
    """The earliest of the most telling kind."""
    return min(outcomes, key=lambda outcome: (outcome.kind, not outcome.message))
