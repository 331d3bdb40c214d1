"""The scores, each a mean of cosine similarities."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Self, TypeVar

from torch import Tensor

from ...base.threads import in_background
from ...config import Settings
from ...data import Subject
from ...models.layout import is_description, weight_files
from ...models.sources import locate
from .encoders import Clip, Dino, Embedder, Picture

log = logging.getLogger(__name__)

MOST_PHOTOS = 32
DOWNLOAD_SECONDS = 180.0
"""Scores are optional, and the Hub's client would retry for much longer."""
FILLER = {"a", "an", "the", "of", "in", "on", "with", "photo", "picture", "image", "style"}
E = TypeVar("E", bound=Embedder)


class Scorer:
    def __init__(self, subjects: Sequence[Subject], dino: Dino | None, clip: Clip | None) -> None:
        self.subjects, self.dino, self.clip = subjects, dino, clip
        self._photos = [dino.pictures(_some_photos(each)) for each in subjects] if dino else []

    @classmethod
    def load(cls, settings: Settings, subjects: Sequence[Subject], cache_dir: Path) -> Self:
        """A model that cannot be had costs a notice and its own scores."""
        dino = _load(Dino, settings.dino_model, cache_dir, "--dino_model", "subject fidelity, variety or drift")
        return cls(subjects, dino, _load(Clip, settings.clip_model, cache_dir, "--clip_model", "prompt fidelity"))

    def score(self, pictures: Mapping[str, Sequence[Picture]]) -> dict[str, float]:
        """Scores by prompt, averaged. A class prompt measures drift; an empty prompt stands for an unknown one."""
        found: dict[str, list[float]] = defaultdict(list)
        for prompt, row in pictures.items():
            for name, score in self._score_row(prompt, row).items():
                found[name].append(score)
        return {name: fmean(scores) for name, scores in found.items()}

    def _score_row(self, prompt: str, row: Sequence[Picture]) -> dict[str, float]:
        of_class = [index for index, subject in enumerate(self.subjects) if subject.class_prompt == prompt]
        scores = {}
        if self.dino:
            features = self.dino.pictures(row)
            if of_class:
                scores["class_drift"] = fmean(similarity(features, self._photos[index]) for index in of_class)
                scores["class_variety"] = variety(features)
            else:
                photos = self._photos[self._subject_of(prompt)]
                scores["subject_fidelity"] = similarity(features, photos)
                scores["variety"], scores["photo_variety"] = variety(features), variety(photos)
        if self.clip and prompt and not of_class:
            scores["prompt_fidelity"] = similarity(self.clip.pictures(row), self.clip.prompts([prompt]))
        return {name: score for name, score in scores.items() if not math.isnan(score)}

    def _subject_of(self, prompt: str) -> int:
        """The subject whose own prompt shares the most telling words with this one."""
        words = [_words(subject.prompt) for subject in self.subjects]
        named = _words(prompt) - FILLER
        return max(range(len(words)), key=lambda index: len(named & words[index]))


def similarity(these: Tensor, those: Tensor) -> float:
    return (these @ those.T).mean().item()


def variety(features: Tensor) -> float:
    """One minus the mean similarity of different pictures: 0 if all are the same, and NaN if there is only one."""
    pairs = features @ features.T
    return 1 - ((pairs.sum() - pairs.trace()) / (len(pairs) * (len(pairs) - 1))).item()


def _some_photos(subject: Subject) -> list[Path]:
    return [photo.path for photo in subject.photos[:: math.ceil(len(subject.photos) / MOST_PHOTOS)]]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _fetch(name: str, cache_dir: Path) -> Path:
    source = locate(name, cache_dir)
    return source.fetch([*filter(is_description, source.files_in()), *weight_files(source.files_in(), None)])


def _load(encoder: type[E], name: str, cache_dir: Path, flag: str, scores: str) -> E | None:
    if name.lower() == "none":
        return None
    try:
        return encoder(in_background(lambda: _fetch(name, cache_dir)).result(DOWNLOAD_SECONDS))
    except Exception as error:
        reason = (str(error) or repr(error)).strip().splitlines()[0].partition(". ")[0].rstrip(".")
        log.warning("No %s, as %s could not be loaded: %s. Give %s a folder, or none.", scores, name, reason, flag)
        return None
