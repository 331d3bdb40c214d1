"""The list of the pictures that a run drew after its export. A stored format."""

from pydantic import ValidationError

from ..base.storage.store import Store, read_if_present
from .manifest import Stored

PICTURES = "pictures/"
RANKING = f"{PICTURES}ranking.json"


class Picture(Stored):
    file: str
    """Within the output."""
    prompt: str
    seed: int
    scores: dict[str, float]


class Ranking(Stored):
    pictures: list[Picture]
    """The most like the subject first."""


def read_ranking(store: Store) -> list[Picture]:
    try:
        return Ranking.model_validate_json(read_if_present(store, RANKING) or b"").pictures
    except ValidationError:
        return []
