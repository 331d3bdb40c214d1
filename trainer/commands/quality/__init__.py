"""The DreamBooth paper's evaluation: a batch with a run for each subject, and a table of their pictures' scores."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ...base.errors import BadInput, Exit
from ...base.storage import is_remote, open_store
from ...base.storage.folder import replace_file
from ...cluster.sources import find_placement
from ...cluster.warm import ALONE
from ...config import Parser, Settings
from ...job import Job
from ...models import open_model
from ...parsing.runs import OF_THE_NODE, read_runs, read_shared
from ...plan.prepare import prepare
from ...state.identity import photos_digest
from ...state.inputs import input_digests
from ...state.ranking import read_ranking
from .. import batch
from .dataset import Case, read_cases

RUNS, ASKED = ".dreamfleet/quality.json", ".dreamfleet/asked.json"
COLUMNS = ("DINO", "CLIP-I", "CLIP-T")
SCORERS = {"dino_model": "facebook/dino-vits16", "clip_model": "openai/clip-vit-base-patch32"}
OF_THE_SUBJECT = {"instance_data_dir", "instance_prompt", "class_data_dir", "class_prompt", "export_prompt"}
INERT = {"output_dir", "work_dir", "report_to", *SCORERS, *OF_THE_NODE}


def parser() -> Parser:
    parser = Parser(prog="dreamfleet quality", usage="%(prog)s DATASET RESULTS [FLAGS]", description=__doc__)
    parser.add_argument("dataset", metavar="DATASET", help="The folder that holds prompts_and_classes.txt.")
    parser.add_argument("results", metavar="RESULTS", help="A folder for the runs.")
    parser.add_argument("--retry_failed", action="store_true", help="Try again the runs that failed in training.")
    return parser


def main(argv: list[str]) -> int:
    node, shared, options = read_shared(argv, parser())
    if given := sorted(OF_THE_SUBJECT & shared.keys()):
        raise BadInput(f"{shared[given[0]].origin} would replace what the data set says of each subject. Leave it out.")
    if argv[:2] != [options.dataset, options.results] or any(map(is_remote, argv[:2])):
        raise BadInput("DATASET and RESULTS come before any flag, and are folders, not buckets.")
    dataset, results = (Path(folder).expanduser().absolute() for folder in (options.dataset, options.results))
    file = _write_runs(read_cases(dataset), results)
    find_placement(node)  # which hides the GPUs that are not to be used
    runs = read_runs(file, shared)
    if len(settings := [run.settings for run in runs if run.settings]) < len(runs):
        raise BadInput(max(run.refusal for run in runs))
    jobs = {Path(each.output_dir).name: prepare(each, ALONE, weights=False) for each in settings}
    scores = _scoring(next(iter(jobs.values())))
    _require_the_same(results, settings[0], jobs)
    batch.main([str(file), *argv[2:]])

    rows = {name: scores(job) for name, job in jobs.items()}
    rows[f"mean of {len(jobs)}"] = list(map(fmean, zip(*rows.values(), strict=True)))
    print(table({name: [f"{score:.3f}" for score in row] for name, row in rows.items()}, COLUMNS))
    return Exit.FINISHED


def _write_runs(cases: list[Case], results: Path) -> Path:
    runs = [
        case.settings(results / "class-images" / case.noun)
        | {"export_prompt": case.prompts, "output_dir": str(results / "runs" / case.photos.name)}
        for case in cases
    ]
    document = {"with_prior_preservation": True, **dict.fromkeys(SCORERS, "none"), "runs": runs}
    replace_file(file := results / RUNS, json.dumps(document, indent=2, ensure_ascii=False).encode())
    return file


def _scoring(any_job: Job) -> Callable[[Job], list[float]]:
    """From a finished run to its `COLUMNS`. The models are loaded now, so that a missing one costs no training."""
    from ...report.scoring.scorer import Scorer, similarity

    unchosen = {name: model for name, model in SCORERS.items() if getattr(any_job.settings, name) == "none"}
    scorer = Scorer.load(any_job.settings.replace(**unchosen), (), any_job.cache_dir)
    if not (dino := scorer.dino) or not (clip := scorer.clip):
        raise BadInput("The table needs both a --dino_model and a --clip_model, so nothing was trained.")

    def scores(job: Job) -> list[float]:
        photos, drawn = [photo.path for photo in job.subjects[0].photos], _drawn(job)
        by_clip = clip.pictures(drawn)
        return [
            similarity(dino.pictures(drawn), dino.pictures(photos)),
            similarity(by_clip, clip.pictures(photos)),
            (by_clip * clip.prompts(list(drawn.values()))).sum(1).mean().item(),
        ]

    return scores


def _require_the_same(results: Path, given: Settings, jobs: Mapping[str, Job]) -> None:
    """A batch skips a finished run unread, and shares class images whatever drew them. Subjects may come and go."""
    job = next(iter(jobs.values()))
    asked: dict[str, Any] = {
        "settings": given.model_dump(mode="json", exclude_unset=True, exclude=INERT | OF_THE_SUBJECT),
        "base weights": open_model(job.settings, job.cache_dir).fingerprint(),
    }
    for name, job in jobs.items():
        asked[f"photos or prompts for {name}"] = [photos_digest(job), *job.settings.export_prompt]
        digests = input_digests(job)
        asked[f"masks or LoRAs for {name}"] = [digests.get(each) for each in ("masks", "lora", "assistant")]
    file = results / ASKED
    stored = json.loads(file.read_bytes()) if file.exists() else {}
    if changed := [name for name in asked if stored.get(name, asked[name]) != asked[name]]:
        raise BadInput(
            f"{results} was begun with other {' and '.join(changed)}, as {ASKED} there records. Restore that, or "
            "choose another RESULTS."
        )
    replace_file(file, json.dumps({**stored, **asked}, indent=2).encode())


def _drawn(job: Job) -> dict[Path, str]:
    """A run's pictures, with their prompts."""
    output = job.settings.output_dir
    drawn = {Path(output, picture.file): picture.prompt for picture in read_ranking(open_store(output))}
    if not drawn or not all(map(Path.exists, drawn)):
        raise BadInput(f"{output} has lost some of its pictures. Remove that folder, and run this again.")
    return drawn


def table(rows: Mapping[str, Sequence[str]], columns: Sequence[str]) -> str:
    lines = [["", *columns], ["---"] * (len(columns) + 1), *([name, *row] for name, row in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
