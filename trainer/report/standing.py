"""A run's status together with what its previews say: the object that `status --json` prints."""

from contextlib import suppress
from typing import Any, Literal

from ..base.storage.store import Store, read_if_present
from ..state.output import PREVIEWS
from ..state.status import Status, read_status
from .verdict import Preview, judge

Standing = dict[str, Any]


def read_standing(store: Store) -> Standing:
    status = read_status(store)
    return _standing(status, [each for each in read_previews(store) if each.step <= status.step])


def read_previews(store: Store) -> list[Preview]:
    previews = []
    for line in (read_if_present(store, PREVIEWS) or b"").splitlines():
        with suppress(ValueError, AttributeError):  # the last row may be half written
            previews.append(Preview.model_validate_json(line))
    return previews


def no_standing(state: Literal["absent", "unknown", "waiting", "refused"], cause: str | None) -> Standing:
    """With the same keys, for an output that has no run to tell of."""
    return _standing(Status(state, 0, [], None, cause, None, []), [])


def _standing(status: Status, previews: list[Preview]) -> Standing:
    recommended = next((step for step in judge(previews).ranking if step in status.checkpoints), None)
    shown = [each for each in previews if each.step == recommended] or previews
    return status._asdict() | {
        "recommended_step": recommended,
        "scores": shown[-1].scores if shown else {},
        "previews": [each.model_dump(include={"step", "scores"}) for each in previews],
    }
