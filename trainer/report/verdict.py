"""What the previews' scores say: which step to use, and whether the run has gone too far."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, field_validator

# Rules of thumb. Each is relative to the run's own photos or base model, as raw similarities differ by subject.
LEAST_PROMPT_FIDELITY = 0.85  # of the first preview's
LEAST_VARIETY = 0.5  # of the photos'
MOST_CLASS_DRIFT = 0.5  # of the way from the first preview to the photos

RULE = (
    "The recommended step is the one most like the photos, among those with a checkpoint that keep "
    f"{LEAST_PROMPT_FIDELITY:.0%} of the first preview's prompt fidelity and "
    f"{LEAST_VARIETY:.0%} of the photos' own variety. If none does, it is the earliest."
)
HELD_OUT_RULE = (
    "The recommended step has the lowest loss on the held-out photos, among those with a checkpoint whose previews do "
    "not look overfitted. If all do, it is the earliest."
)


class Preview(BaseModel):
    """A row of samples/previews.jsonl."""

    model_config = ConfigDict(frozen=True)

    step: int
    pictures: dict[str, list[str]]
    """For each prompt, its files within the output."""
    scores: dict[str, float]
    held_out: str | None = None
    """A digest of what `held_out_loss` was measured on."""

    @field_validator("scores", mode="before")
    @classmethod
    def _only_numbers(cls, scores: dict[str, float | None]) -> dict[str, float]:
        return {name: score for name, score in scores.items() if score is not None and math.isfinite(score)}


@dataclass(frozen=True)
class Verdict:
    ranking: list[int]
    """The steps that could be recommended, best first."""
    overfitted: dict[int, list[str]]
    """The steps that show signs of overfitting, with those signs."""
    drifted: list[int]
    """The steps at which the plain class prompt yields the subject."""
    stored: Collection[int] | None = None
    """The steps that have a checkpoint, if that is known. No other is recommended."""

    @property
    def recommended(self) -> int | None:
        return next((step for step in self.ranking if self.stored is None or step in self.stored), None)


def judge(previews: Sequence[Preview]) -> Verdict:
    """A new preview either takes the recommendation or leaves it alone, so one spared checkpoint is enough."""
    comparable = [each for each in previews if each.pictures.keys() == previews[-1].pictures.keys()]
    first = {name: score for each in reversed(comparable) for name, score in each.scores.items()}
    trained = [each for each in comparable if each.step > 0]
    overfitted = {each.step: signs for each in trained if (signs := _signs_of_overfitting(each.scores, first))}
    held_out = previews[-1].held_out if previews else None
    deciding = "held_out_loss" if held_out else "subject_fidelity"
    scored = [each for each in trained if deciding in each.scores and held_out in (None, each.held_out)]
    sound = [each for each in scored if each.step not in overfitted]
    sound.sort(key=lambda each: each.scores[deciding], reverse=not held_out)
    ranking = list(dict.fromkeys(each.step for each in sound + scored[:1]))
    drifted = [each.step for each in trained if _has_drifted(each.scores, first)]
    return Verdict(ranking, overfitted, drifted)


def _signs_of_overfitting(scores: dict[str, float], first: dict[str, float]) -> list[str]:
    signs = []
    now, before = scores.get("prompt_fidelity"), first.get("prompt_fidelity", 0)
    if now is not None and before > 0 and now < LEAST_PROMPT_FIDELITY * before:
        signs.append(f"the pictures follow their prompts less ({now:.3f}, from {before:.3f})")
    now, photos = scores.get("variety"), scores.get("photo_variety", 0)
    if now is not None and now < LEAST_VARIETY * photos:
        signs.append(f"the pictures are all alike (variety {now:.3f}, against the photos' {photos:.3f})")
    return signs


def _has_drifted(scores: dict[str, float], first: dict[str, float]) -> bool:
    if "class_drift" not in scores:
        return False
    start, photos = first["class_drift"], 1 - scores.get("photo_variety", 0)
    return start < photos and scores["class_drift"] - start > MOST_CLASS_DRIFT * (photos - start)
