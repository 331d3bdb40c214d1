"""What the benchmarks of named jobs share: options, time limits, logs and the file of results."""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from .measure import measure
from .outside import record


def add_options(parser: argparse.ArgumentParser, jobs: Collection[str], *, limit: float = 300) -> None:
    def job(name: str) -> str:
        if name not in jobs:
            raise argparse.ArgumentTypeError(f"no job is called {name}")
        return name

    parser.add_argument("names", nargs="*", type=job, metavar="NAME", help=f"any of {', '.join(jobs)}")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "dreamfleet-benchmarks"))
    parser.add_argument("--models", type=Path, help="default: in the scratch folder")
    parser.add_argument("--outputs", type=Path, help="for checkpoints and exports; default: the scratch folder")
    parser.add_argument("--logs", type=Path, help="default: in the scratch folder")
    parser.add_argument("--limit", type=float, default=limit, help="seconds for each process")
    parser.add_argument("--total_limit", type=float, default=math.inf, help="seconds for them all")
    parser.add_argument("--rehearse", action="store_true", help="with toy models, on a CPU")


class Runner:
    def __init__(self, options: argparse.Namespace, results: Path) -> None:
        self.options, self.results = options, results
        self.models: Path = options.models or options.scratch / "models"
        self.outputs: Path = options.outputs or options.scratch
        self._logs: Path = options.logs or options.scratch / "logs"
        self._ends = time.monotonic() + options.total_limit
        self._failed: dict[str, bool] = {}

    @property
    def failed(self) -> bool:
        return any(self._failed.values())

    def in_time(self, names: Sequence[str]) -> Iterator[str]:
        self._logs.mkdir(parents=True, exist_ok=True)
        os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
        for index, name in enumerate(names):
            if time.monotonic() > self._ends:
                raise SystemExit(f"--total_limit left no time for {', '.join(names[index:])}")
            yield name

    def log(self, name: str, part: str) -> Path:
        return self._logs / f"{name}.{part}.log"

    def measure(
        self, name: str, part: str, target: str, *arguments: Any, cold: bool = False, **variables: str
    ) -> dict[str, Any]:
        """One part of a job. All parts of all jobs share their compiled kernels."""
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(self.options.scratch / "inductor")} | variables
        limit = min(self.options.limit, self._ends - time.monotonic())
        result = measure(target, *arguments, log=self.log(name, part), limit=limit, environment=variables, cold=cold)
        outcome = result.get("error") or result.get("seconds_per_step", "done")
        print(name, part, outcome, f"({result['wall_seconds']:.0f} s)", flush=True)
        return result

    def record(self, name: str, result: dict[str, Any]) -> None:
        parts = result, result.get("measured", {}), result.get("sample", {}), *result.get("baselines", {}).values()
        self._failed[name] = any("error" in part for part in parts)
        record(self.results, name, result)
