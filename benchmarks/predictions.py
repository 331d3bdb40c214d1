"""The planner's memory predictions, written down before their jobs are run, and the measurements beside them.

python -m benchmarks.predictions record --photos DIR --torch 2.11 [NAME ...]
python -m benchmarks.predictions run --photos DIR [NAME ...]

With no names it takes the jobs that have not run.

A prediction is final once its job has run. After fitting the planner to a job, hold it to new ones.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from packaging.version import Version

from trainer.plan import memory

from . import command
from .cases import PREVIEWS, PROMPT
from .runner import Runner, add_options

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
    "sd15-text-encoder-zero2-offload": (
        "sd15",
        {"gpu_memory": 9, "train_text_encoder": True, "zero_stage": 2, "offload_optimizer_device": "cpu"},
    ),
    "z-image-lora-zero3-offload": ("z-image", LORA | ZERO3_OFFLOAD | {"gpu_memory": 11}),
    "klein-lora-zero3-offload-batch": ("flux2-klein", LORA | ZERO3_OFFLOAD | {"gpu_memory": 11, "train_batch_size": 4}),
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
    "z-image-lora-batch": ("z-image", LORA | {"gpu_memory": 13, "train_batch_size": 2}),
    "sdxl-lora-zero1-of-5": ("sdxl", LORA | {"gpu_memory": 23, "zero_stage": 1, "train_batch_size": 5}),
    "sdxl-lora-zero2-of-3": ("sdxl", {"rank": 32, "gpu_memory": 16, "zero_stage": 2, "train_batch_size": 3}),
}
"""Each is a model and its settings. All have a cap, so that the plan is the same with the GPU and without it."""
SHORT = {"max_train_steps": 4, "mixed_precision": "bf16", "dino_model": "none", "clip_model": "none"}
TOLERANCE = 1.1


def _settings(name: str, model: Path, runner: Runner) -> dict[str, Any]:
    options = runner.options
    places = {
        "pretrained_model_name_or_path": str(model),
        "instance_data_dir": str(options.photos),
        "output_dir": str(runner.outputs / name / "output"),
        "work_dir": str(options.scratch / "work" / name),
    }
    return places | {"instance_prompt": PROMPT} | SHORT | JOBS[name][1]


def predict(names: list[str], stored: dict[str, Any], runner: Runner) -> int:
    from . import architectures  # torch's import, which `run` does not wait for

    if measured := [name for name in names if "measured" in stored.get(name, {})]:
        raise SystemExit(f"{measured[0]} has been run, so nothing can be predicted of it any more. Add another job.")
    torch = runner.options.torch
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    for name in names:
        kind, settings = JOBS[name]
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.object(memory, "PINS_EXACTLY", torch.release >= memory.PINS_EXACTLY_SINCE),
        ):
            job = command.planned(_settings(name, architectures.write(kind, folder, "meta"), runner), 1, weights=False)
            prediction = command.predicted(job, saves=True)
        stored[name] = {"model": kind, "settings": settings, "commit": commit, "for_torch": str(torch)}
        stored[name] |= prediction
    runner.results.write_text(json.dumps(stored, indent=2) + "\n")
    return 0


def run(names: list[str], stored: dict[str, Any], runner: Runner) -> int:
    if missing := [name for name in names if name not in stored]:
        raise SystemExit(f"{runner.results} has no prediction for {missing[0]}. Record it first.")
    rehearse = runner.options.rehearse
    for name in runner.in_time(names):
        kind, changes = JOBS[name]
        if not ((model := runner.models / kind) / "model_index.json").exists():
            sparse_encoders = not changes.get("train_text_encoder")
            runner.measure(name, "model", "ours.write_model", kind, model, rehearse, None, sparse_encoders)
        (runner.outputs / name).mkdir(parents=True, exist_ok=True)
        settings = _settings(name, model, runner) | ({"resolution": 64} if rehearse else {})
        result = runner.measure(name, "ours", "command.train", settings, cold=True)
        shutil.rmtree(runner.outputs / name)
        runner.record(name, stored[name] | compared(stored[name], result))
    return runner.failed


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
    add_options(parser, JOBS, limit=120)
    parser.add_argument("--torch", type=Version, help="to record: the version that the jobs will run with")
    parser.add_argument("--file", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.set_defaults(scratch=Path(tempfile.gettempdir(), "dreamfleet-predictions"))
    options = parser.parse_intermixed_args()
    if options.action == "record" and not options.torch:
        parser.error("record needs --torch, since versions pin host memory differently")
    stored = json.loads(options.file.read_text()) if options.file.exists() else {}
    names = options.names or [name for name in JOBS if "measured" not in stored.get(name, {})]
    return (predict if options.action == "record" else run)(names, stored, Runner(options, options.file))


if __name__ == "__main__":
    raise SystemExit(main())
