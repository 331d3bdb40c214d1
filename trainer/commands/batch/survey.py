"""`plan` and `status` for a whole batch."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...base.console import duration
from ...base.errors import BadInput, Exit, Failure
from ...base.storage import is_remote
from ...base.storage.many import open_many_to_read
from ...base.storage.store import Store
from ...cluster.sources import find_placement
from ...cluster.warm import ALONE
from ...config import Parser
from ...data import forgetting
from ...parsing.runs import Run, read_shared
from ...plan import summary
from ...plan.duration import predict
from ...plan.prepare import prepare
from ...report.comparison import write_comparison
from ...report.standing import Standing, no_standing, read_standing
from ...state.status import NoRun
from .source import SUFFIXES, RunSource

log = logging.getLogger(__name__)

READERS = 16


def names_runs(argv: Sequence[str]) -> bool:
    """Whether the arguments of `plan` begin with a batch."""
    first = next((word for word in argv if word != "--json"), "-")
    return not first.startswith("-") and (first.endswith(SUFFIXES) or is_remote(first) or Path(first).is_dir())


def plan(argv: Sequence[str]) -> int:
    parser = Parser(prog="dreamfleet plan", usage="%(prog)s RUNS [FLAGS]", description="Check every run of a batch.")
    parser.add_argument("runs", metavar="RUNS")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    node, shared, options = read_shared(argv, parser)
    find_placement(node)  # which hides the GPUs that are not to be used
    plans = [_plan(run) for run in _runs(RunSource(options.runs, shared))]
    refused = sum(bool(each["cause"]) for each in plans)
    totals: dict[str, Any] = {
        "refused": refused,
        **{name: sum(each[name] for each in plans) for name in ("steps", "samples")},
    }
    totals["gpu_seconds"] = _gpu_seconds([each["seconds"] for each in plans if not each["cause"]])
    if options.json:
        print(json.dumps({"runs": plans, **totals}, indent=2))
    else:
        for each in plans:
            print(f"{each['name']} -> {each['output_dir'] or '?'}\n  {each['summary'] or 'refused: ' + each['cause']}")
        print(f"\n{len(plans)} runs, {refused} refused: {totals['steps']:,} steps of {totals['samples']:,} samples.")
        if totals["gpu_seconds"]:
            print(f"One H100 would take {duration(totals['gpu_seconds'])}, without downloads.")
    return Exit.BAD_INPUT if refused else Exit.FINISHED


def _plan(run: Run) -> dict[str, Any]:
    known = {"name": run.name, "output_dir": run.output_dir}
    try:
        if not run.settings:
            raise BadInput(run.refusal)
        log.info("Checking %s", run.name)
        with forgetting(run.settings):
            job = prepare(run.settings, ALONE, weights=False)
    except Failure as refusal:
        absent = dict.fromkeys(("summary", "settings", "layout", "memory", "seconds"))
        return known | {"cause": str(refusal), "steps": 0, "samples": 0} | absent
    return known | {
        "cause": None,
        "steps": job.settings.max_train_steps,
        "samples": job.settings.max_train_steps * job.global_batch_size,
        "summary": summary.headline(job),
        "settings": job.settings.model_dump(mode="json"),
        "layout": job.layout.model_dump(),
        "memory": summary.memory(job),
        "seconds": predict(job),
    }


def _gpu_seconds(runs: list[dict[str, float] | None]) -> float | None:
    """On one worker, which starts once."""
    if not runs or None in runs:
        return None
    starts, wholes = zip(*((parts["start"], sum(parts.values())) for parts in runs if parts), strict=True)
    return round(sum(wholes) - sum(starts) + max(starts), 1)


def status(location: str, page: str | None) -> dict[str, Any]:
    source = RunSource(location, read_shared([], Parser())[1])
    asked = _runs(source)
    stores = open_many_to_read(run.output_dir for run in asked if run.output_dir)
    with ThreadPoolExecutor(READERS) as threads:
        runs = list(threads.map(_standing, asked, [stores.get(run.output_dir or "") for run in asked]))
    if page:
        write_comparison(Path(page).expanduser(), source.name, runs)
    gpu_seconds = round(sum(run["gpu_seconds"] or 0 for run in runs), 1)
    return {"runs": runs, "counts": Counter(run["state"] for run in runs), "gpu_seconds": gpu_seconds}


def _standing(run: Run, store: Store | None) -> Standing:
    try:
        if not store:
            raise NoRun
        standing = read_standing(store)
    except NoRun:
        # What is amiss in a run that has an output may be made up for by the flags that `batch` is given.
        standing = no_standing("waiting", None) if run.output_dir else no_standing("refused", run.refusal)
    except Failure as error:
        standing = no_standing("unknown", str(error))
    return {"name": run.name, "output_dir": run.output_dir} | standing


def table(batch: dict[str, Any]) -> str:
    rows = [("OUTPUT", "STATE", "STEP", "BEST", "LIKENESS", "CAUSE")]
    for run in batch["runs"]:
        step = f"{run['step']}/{run['max_train_steps']}" if run["max_train_steps"] else ""
        likeness = f"{run['scores']['subject_fidelity']:.3f}" if "subject_fidelity" in run["scores"] else ""
        cause = " ".join((run["refusal"] or run["cause"] or "").split())
        rows.append(
            (run["output_dir"] or run["name"], run["state"], step, str(run["recommended_step"] or ""), likeness, cause)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    tally = ", ".join(f"{count} {state}" for state, count in batch["counts"].items())
    return "\n".join([*lines, "", f"{tally}; {duration(batch['gpu_seconds'])} of GPU time so far"])


def _runs(source: RunSource) -> list[Run]:
    if runs := source.read():
        return runs
    raise BadInput(f"{source.location} holds no .yaml, .yml or .json file.")
