"""The planner's memory predictions, written down before their jobs are run, and the measurements beside them.

python -m benchmarks.predictions record --photos DIR --torch 2.11 [NAME ...]
python -m benchmarks.predictions run --photos DIR [NAME ...]

A prediction is final once its job has run. After fitting the planner to a job, hold it to new ones.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from packaging.version import Version

from trainer.plan import memory

from . import command
from .cases import PREVIEWS, PROMPT
from .measure import measure
from .outside import record

LORA = {"rank": 16}
EAGER_ADAFACTOR = {"optimizer": "adafactor", "compile": "off"}
ZERO3_OFFLOAD = {"zero_stage": 3, "offload_param_device": "cpu", "gradient_checkpointing": True}
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "klein-lora-streamed": ("flux2-klein", LORA | PREVIEWS | {"gpu_memory": 6}),
    "klein-lora-int8": ("flux2-klein", LORA | {"gpu_memory": 6, "base_precision": "int8"}),
    "klein-full-streamed": ("flux2-klein", EAGER_ADAFACTOR | {"gpu_memory": 10, "host_memory": 13}),
    "klein-lora-zero3-offload": ("flux2-klein", LORA | ZERO3_OFFLOAD | {"gpu_memory": 7}),
    "flux-lora-streamed": ("flux", LORA | {"gpu_memory": 15}),
    "flux-lora-nf4": ("flux", LORA | {"gpu_memory": 8, "base_precision": "nf4"}),
    "sdxl-lora-zero2": ("sdxl", LORA | {"gpu_memory": 11, "zero_stage": 2}),
    "sd15-text-encoder-zero2-offload": (
        "sd15",
        {"gpu_memory": 9, "train_text_encoder": True, "zero_stage": 2, "offload_optimizer_device": "cpu"},
    ),
    "z-image-lora-zero3-offload": ("z-image", LORA | ZERO3_OFFLOAD | {"gpu_memory": 11}),
    "klein-lora-zero3-offload-batch": ("flux2-klein", LORA | ZERO3_OFFLOAD | {"gpu_memory": 11, "train_batch_size": 4}),
    "sdxl-lora-zero1-batch": ("sdxl", {"rank": 8, "gpu_memory": 22, "zero_stage": 1, "train_batch_size": 4}),
    "sd15-zero2-offload-batch": (
        "sd15",
        {"gpu_memory": 5.5, "train_batch_size": 4, "zero_stage": 2, "offload_optimizer_device": "cpu"},
    ),
    "flux-lora-int8-previews": ("flux", LORA | PREVIEWS | {"gpu_memory": 11, "base_precision": "int8"}),
    "flux-lora-batch": ("flux", {"rank": 32, "gpu_memory": 22, "train_batch_size": 2}),
    "z-image-lora-previews": ("z-image", LORA | PREVIEWS | {"gpu_memory": 11}),
    "qwen-lora-streamed": ("qwen-image", LORA | {"gpu_memory": 15, "base_precision": "fp8"}),
    "flux-lora-fp8-768": ("flux", LORA | {"gpu_memory": 11, "base_precision": "fp8", "resolution": 768}),
    "klein-lora-batch-previews": ("flux2-klein", LORA | PREVIEWS | {"gpu_memory": 7.3, "train_batch_size": 2}),
    "sdxl-lora-zero2-batch": ("sdxl", {"rank": 32, "gpu_memory": 15, "zero_stage": 2, "train_batch_size": 2}),
    "z-image-lora-batch": ("z-image", LORA | {"gpu_memory": 13, "train_batch_size": 2}),
}
"""Each is a model and its settings. All have a cap, so that the plan is the same with the GPU and without it."""
SHORT = {"max_train_steps": 4, "mixed_precision": "bf16", "dino_model": "none", "clip_model": "none"}
TOLERANCE = 1.1


def _settings(name: str, model: Path, options: argparse.Namespace) -> dict[str, Any]:
    places = {
        "pretrained_model_name_or_path": str(model),
        "instance_data_dir": str(options.photos),
        "output_dir": str(options.outputs / name / "output"),
        "work_dir": str(options.scratch / "work" / name),
    }
    return places | {"instance_prompt": PROMPT} | SHORT | JOBS[name][1]


def predict(names: list[str], stored: dict[str, Any], options: argparse.Namespace) -> int:
    from . import architectures  # torch's import, which `run` does not wait for

    if measured := [name for name in names if "measured" in stored.get(name, {})]:
        raise SystemExit(f"{measured[0]} has been run, so nothing can be predicted of it any more. Add another job.")
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    for name in names:
        kind, settings = JOBS[name]
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.object(memory, "PINS_EXACTLY", options.torch.release >= memory.PINS_EXACTLY_SINCE),
        ):
            job = command.planned(_settings(name, architectures.write(kind, folder, "meta"), options), 1, weights=False)
            prediction = command.predicted(job, saves=True)
        stored[name] = {"model": kind, "settings": settings, "commit": commit, "for_torch": str(options.torch)}
        stored[name] |= prediction
    options.file.write_text(json.dumps(stored, indent=2) + "\n")
    return 0


def run(names: list[str], stored: dict[str, Any], options: argparse.Namespace) -> int:
    if missing := [name for name in names if name not in stored]:
        raise SystemExit(f"{options.file} has no prediction for {missing[0]}. Record it first.")
    options.logs.mkdir(parents=True, exist_ok=True)
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
    ends, failed = time.monotonic() + options.total_limit, False

    def measured(label: str, target: str, *arguments: Any, cold: bool) -> dict[str, Any]:
        log, limit = options.logs / f"{label}.log", min(options.limit, ends - time.monotonic())
        return measure(target, *arguments, log=log, limit=limit, environment={}, cold=cold)

    for index, name in enumerate(names):
        if time.monotonic() > ends:
            raise SystemExit(f"--total_limit left no time for {', '.join(names[index:])}")
        kind, changes = JOBS[name]
        if not ((model := options.models / kind) / "model_index.json").exists():
            sparse_encoders = not changes.get("train_text_encoder")
            measured(kind, "ours.write_model", kind, model, options.rehearse, None, sparse_encoders, cold=False)
        (options.outputs / name).mkdir(parents=True, exist_ok=True)
        settings = _settings(name, model, options) | ({"resolution": 64} if options.rehearse else {})
        result = measured(name, "command.train", settings, cold=True)
        shutil.rmtree(options.outputs / name)
        failed |= "error" in result
        record(options.file, name, stored[name] | compared(stored[name], result))
    return failed


def compared(prediction: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """A job that failed, or ran in another layout, says nothing of the prediction."""
    if "error" in result or result["layout"] != prediction["layout"]:
        return {"measured": result}
    pairs = {place: (prediction[f"predicted_{place}_gib"], result[f"peak_{place}_gib"]) for place in ("gpu", "host")}
    holds = {f"{place}_holds": peak <= predicted <= TOLERANCE * peak for place, (predicted, peak) in pairs.items()}
    return {"measured": result | holds}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=("record", "run"), help="only `run` needs a GPU")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: those not yet run, of {', '.join(JOBS)}")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--torch", type=Version, help="to record: the version that the jobs will run with")
    parser.add_argument("--file", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "dreamfleet-predictions"))
    parser.add_argument("--models", type=Path, help="default: in the scratch folder")
    parser.add_argument("--outputs", type=Path, help="for checkpoints and exports; default: the scratch folder")
    parser.add_argument("--logs", type=Path, help="default: in the scratch folder")
    parser.add_argument("--limit", type=float, default=120, help="seconds for each process")
    parser.add_argument("--total_limit", type=float, default=math.inf, help="seconds for them all")
    parser.add_argument("--rehearse", action="store_true", help="with toy models, on a CPU")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - JOBS.keys():
        parser.error(f"no job is called {min(unknown)}")
    if options.action == "record" and not options.torch:
        parser.error("record needs --torch, since versions pin host memory differently")
    options.models = options.models or options.scratch / "models"
    options.outputs = options.outputs or options.scratch
    options.logs = options.logs or options.scratch / "logs"
    stored = json.loads(options.file.read_text()) if options.file.exists() else {}
    names = options.names or [name for name in JOBS if "measured" not in stored.get(name, {})]
    return (predict if options.action == "record" else run)(names, stored, options)


if __name__ == "__main__":
    raise SystemExit(main())
