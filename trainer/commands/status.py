"""`dreamfleet status OUTPUT_DIR`: how a run stands, from its output alone."""

import json
from pathlib import Path

from ..base.console import duration
from ..base.errors import BadInput, Exit
from ..base.storage import open_store
from ..config import Parser
from ..report.standing import Standing, no_standing, read_standing
from ..state.status import NoRun
from .batch import survey
from .batch.source import SUFFIXES


def main(argv: list[str]) -> int:
    parser = Parser(prog="dreamfleet status", description="Show a run's state, step and checkpoints.")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", help="The run's folder or s3:// URL, or a file of runs.")
    parser.add_argument("--batch", action="store_true", help="The folder or URL holds a batch's config files.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, for scripts.")
    parser.add_argument("--page", metavar="FILE", help="Also write an HTML page that compares a batch's runs.")
    try:
        arguments = parser.parse_args(argv)
        location = arguments.output_dir
        if arguments.batch or (location.endswith(SUFFIXES) and Path(location).is_file()):
            batch = survey.status(location, arguments.page)
            print(json.dumps(batch, indent=2) if arguments.json else survey.table(batch))
            return Exit.FINISHED
        if arguments.page:
            raise BadInput("--page compares the runs of a batch. One run has its own report.html.")
        standing = read_standing(open_store(location))
    except Exception as error:
        if "--json" in argv:
            print(json.dumps(no_standing("absent" if isinstance(error, NoRun) else "unknown", str(error)), indent=2))
        raise
    print(json.dumps(standing, indent=2) if arguments.json else _readable(standing))
    return Exit.BAD_INPUT if standing["state"] == "refused" else Exit.FINISHED


def _readable(run: Standing) -> str:
    on_gpus = f", {duration(run['gpu_seconds'])} of GPU time" if run["gpu_seconds"] else ""
    lines = {
        "State": run["state"] + (f" on {run['host']}" if run["host"] else ""),
        "Cause": run["cause"],
        "Refused": run["refusal"] != run["cause"] and run["refusal"],
        "Step": f"{run['step']} of {run['max_train_steps']}" if run["max_train_steps"] else str(run["step"]),
        "Checkpoints": ", ".join(map(str, run["checkpoints"])) or "none",
        "Damaged": "; ".join(run["damaged"]),
        "Recommended": run["recommended_step"] and f"step {run['recommended_step']}",
        "Scores": ", ".join(f"{name.replace('_', ' ')} {score:.3f}" for name, score in run["scores"].items()),
        "Time": run["started_at"] and f"{duration(run['seconds'])} since {run['started_at']}{on_gpus}",
    }
    return "\n".join(f"{label + ':':<13}{text}" for label, text in lines.items() if text)
