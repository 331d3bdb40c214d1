"""`dreamfleet train` as a user would run it. Like the launcher itself, this imports no torch."""

import json
import math
from pathlib import Path
from typing import Any

import yaml

from trainer import cli
from trainer.cluster.placement import Placement
from trainer.config import Settings
from trainer.job import Job
from trainer.plan import summary
from trainer.plan.prepare import prepare


def train(settings: dict[str, Any]) -> dict[str, Any]:
    output = Path(settings["output_dir"])
    config = output.with_suffix(".yaml")
    config.write_text(yaml.safe_dump(settings))
    prediction = predicted(planned(settings, 1), saves=True)
    if code := cli.main(["train", "--config", str(config)]):
        raise SystemExit(code)
    rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return measured(rows) | prediction


def sample(settings: dict[str, Any]) -> None:
    output = settings["output_dir"]
    flags = [
        f"--prompt={settings['instance_prompt']}",
        f"--work_dir={settings['work_dir']}",
        f"--dest={output}-samples",
    ]
    if code := cli.main(["sample", output, *flags, "--num_images=1"]):
        raise SystemExit(code)


def planned(settings: dict[str, Any], ranks: int, *, weights: bool = True) -> Job:
    placement = Placement("benchmark", ("localhost",), (ranks,), 0, "127.0.0.1", 0)
    return prepare(Settings(**settings), placement, weights=weights)


def predicted(job: Job, *, saves: bool) -> dict[str, Any]:
    """Made and logged before the job runs, so that it is on record whatever becomes of the job."""
    memory = summary.memory(job)
    prediction = {
        "predicted_gpu_gib": memory["gpu_peak_gib"],
        "predicted_host_gib": memory["host_peak_gib" if saves else "host_gib"],
        "pcie_per_step_gib": memory["pcie_per_step_gib"],
        "layout": job.layout.model_dump(exclude_defaults=True),
    }
    print(json.dumps(prediction), flush=True)
    return prediction


def measured(rows: list[dict[str, Any]]) -> dict[str, Any]:
    if not math.isfinite(float(rows[-1]["grad_norm"] or "nan")):
        raise RuntimeError("the last step was skipped")
    return {
        "step_seconds": [row["seconds"] for row in rows],
        "losses": [row["loss"] for row in rows[:14]],
        "allocated_gpu_gib": rows[-1].get("gpu_memory_gib"),
    }
