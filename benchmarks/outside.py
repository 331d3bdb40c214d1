"""Commands timed from outside, from process start to exit, as in a pod of their own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainer.cluster.gpus import visible_gpus

CACHES = ("TMPDIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
LIBRARIES = ("torch", "deepspeed", "diffusers", "transformers", "accelerate")


def timed_lines(arguments: list[str], pod: Path, log: Path) -> Iterator[tuple[float, str]]:
    """The lines of `dreamfleet ARGUMENTS`, each with the seconds since its start, and an empty one at its exit.

    All its caches are in `pod`, but for the kernel's of files.
    """
    for name in CACHES:
        (pod / name).mkdir(parents=True, exist_ok=True)
    variables = {name: str(pod / name) for name in CACHES} | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    command = [sys.executable, "-m", "trainer", *arguments, f"--work_dir={pod / 'work'}"]
    began = time.monotonic()
    with (
        log.open("a", buffering=1) as kept,
        subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            for line in process.stderr:
                seconds = time.monotonic() - began
                kept.write(f"{seconds:8.2f} {line}")
                yield seconds, line
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise SystemExit(f"dreamfleet {arguments[0]} exited {process.returncode}: see {log}")
    yield time.monotonic() - began, ""


def machine() -> dict[str, Any]:
    card = next((gpu.name for gpu in visible_gpus()), "CPU")
    return {"card": card, "versions": {name: version(name) for name in LIBRARIES}}


def record(results: Path, name: str, result: dict[str, Any]) -> None:
    stored = json.loads(results.read_text()) if results.exists() else {}
    results.write_text(json.dumps(stored | {name: _rounded(result) | machine()}, indent=2) + "\n")
    print(name, json.dumps(_rounded(result)), flush=True)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value
