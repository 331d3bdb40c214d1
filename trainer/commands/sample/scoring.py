"""Scores for pictures, whatever made them."""

from collections import defaultdict
from pathlib import Path

from ... import data
from ...base import storage
from ...base.errors import BadInput
from ...config import Settings
from ...data.captions import read_captions
from ...data.folders import list_folder
from ...data.inspection import inspect_all

Files = dict[str, list[Path]]
"""Pictures by their prompt."""


def find_pictures(location: str, prompts: list[str], cache_dir: Path) -> Files:
    """Each picture's prompt is its caption, or else the one given."""
    if len(prompts) > 1:
        raise BadInput("--score FOLDER takes at most one --prompt. For several, give each picture a .txt caption.")
    root = storage.local_copy(location, cache_dir)
    if not root.is_dir() or not (listing := list_folder(root, list(root.rglob("thumbnails")))).pictures:
        raise BadInput(f"There are no pictures in {location}. Give --score a folder of them.")
    captions, problems = read_captions(listing, None)
    if problems := [*problems, *inspect_all(listing.pictures, root, cache_dir)[1]]:
        raise BadInput("\n".join(problems))
    files: Files = defaultdict(list)
    for path in listing.pictures:
        files[captions.get(path) or "".join(prompts)].append(path)
    return files


def score(files: Files, settings: Settings, subjects: tuple[data.Subject, ...], cache_dir: Path) -> dict[str, float]:
    from ...report.scoring.scorer import Scorer

    scorer = Scorer.load(settings, subjects, cache_dir)
    if not (scores := scorer.score(files)):
        raise BadInput("There is no model to score these pictures with. Give --dino_model a folder or a Hub name.")
    return scores
