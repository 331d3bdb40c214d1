"""One page for a batch: its runs side by side, with the settings that differ, their scores and their pictures."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from ..base.errors import BadInput
from ..base.storage.folder import disk_errors, replace_file
from ..base.storage.many import open_one_of_many
from ..base.storage.store import Store, is_contained
from ..config.groups.cluster import ClusterSettings
from ..state.identity import OF_SPEED
from ..state.ranking import read_ranking
from ..state.record import read_record
from .history import thumbnail
from .standing import Standing, read_previews

MARK = b'<meta name="generator" content="dreamfleet batch">'
MOST_PROMPTS, MOST_SEEDS = 4, 2
READERS = 8
SCORES = ("subject_fidelity", "prompt_fidelity", "variety", "fixed_noise_loss", "held_out_loss")
UNTELLING = {"output_dir", "work_dir", "hub_model_id", *OF_SPEED, *ClusterSettings.model_fields}


class ComparedRun(NamedTuple):
    standing: Standing
    settings: dict[str, Any]
    scores: dict[str, float]
    pictures: dict[str, list[str]]
    """For each prompt, data: URLs."""


def write_comparison(file: Path, name: str, runs: Sequence[Standing]) -> None:
    with disk_errors(file):
        if file.exists() and MARK not in file.read_bytes():
            raise BadInput(f"{file} exists, and is not a batch's page. Choose another --page.")
    with ThreadPoolExecutor(READERS) as threads:
        rows = list(threads.map(_row, runs))
    begun = [row.settings for row in rows if row.settings]
    names = sorted({name for settings in begun for name in settings} - UNTELLING)
    templates = FileSystemLoader(Path(__file__).with_name("templates"))
    jinja = Environment(loader=templates, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = jinja.get_template("comparison.html").render(
        name=name,
        rows=rows,
        differing=[name for name in names if any(each.get(name) != begun[0].get(name) for each in begun)],
        scores=[name for name in SCORES if any(name in row.scores for row in rows)],
    )
    replace_file(file, page.encode(errors="replace"))


def _row(run: Standing) -> ComparedRun:
    if run["max_train_steps"] is None:  # there is no record
        return ComparedRun(run, {}, {}, {})
    store = open_one_of_many(run["output_dir"])
    record, pictures = read_record(store), defaultdict(list)
    previewed = _previewed(store, run)
    by_prompt, scores = (previewed, {}) if previewed else _exported(store)
    for prompt, files in list(by_prompt.items())[:MOST_PROMPTS]:
        for key in filter(is_contained, files[:MOST_SEEDS]):
            with suppress(OSError), Image.open(BytesIO(store.read(key))) as image:  # it may have been removed
                pictures[prompt].append(f"data:image/webp;base64,{b64encode(thumbnail(image)).decode()}")
    return ComparedRun(run, record.settings if record else {}, scores | run["scores"], dict(pictures))


def _previewed(store: Store, run: Standing) -> dict[str, list[str]]:
    previews = {preview.step: preview for preview in read_previews(store) if preview.step <= run["step"]}
    return previews.get(run["recommended_step"], previews[max(previews)]).pictures if previews else {}


def _exported(store: Store) -> tuple[dict[str, list[str]], dict[str, float]]:
    """The files drawn after the export, by seed so that the runs' pictures line up, and their mean scores."""
    files, scores = defaultdict(list), defaultdict(list)
    for picture in sorted(read_ranking(store), key=lambda picture: (picture.prompt, picture.seed)):
        files[picture.prompt].append(picture.file)
        for name, score in picture.scores.items():
            scores[name].append(score)
    return files, {name: fmean(values) for name, values in scores.items()}
