"""Time a full-size step of each family, beside diffusers' script for it or else a plain loop over the stock model.

python -m benchmarks.families --examples DIFFUSERS/examples/dreambooth --photos DIR [NAME ...]

With no names it runs every job.
"""

import argparse
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from .cases import PROMPT, REHEARSAL_SIDE
from .measure import rank_zero_of
from .runner import Runner, add_options

STEPS, BASELINE_STEPS = 9, 6
COLUMNS = ("--image_column=after", "--cond_image_column=before", "--caption_column=instruction")


@dataclass(frozen=True)
class Case:
    model: str
    script: str = ""
    """What follows `train_dreambooth_lora_` in its name."""
    flags: str = ""
    """More for the script."""
    edits: bool = False
    ranks: int = 1
    """More than 1: all weights train under ZeRO-3 on the fewest GPUs that hold them, and this one plays a rank."""
    fp8_matmul: bool = False
    """For us alone: the baselines have nothing like it."""


CASES = {
    "flux-kontext-lora": Case("flux-kontext", "flux_kontext", edits=True),
    "flux2-klein-lora": Case("flux2-klein", "flux2_klein", "--text_encoder_out_layers 9 18 27"),
    "flux2-klein-edit-lora": Case("flux2-klein", "flux2_klein_img2img", edits=True),
    "flux2-dev-lora": Case("flux2-dev", "flux2"),
    "flux3-klein-lora": Case("flux3-klein"),
    "qwen-lora": Case("qwen-image", "qwen_image"),
    "qwen-edit-lora": Case("qwen-edit", edits=True),
    "qwen-2.1-lora": Case("qwen-2.1"),
    "krea2-lora": Case("krea2", "krea2"),
    "z-image-lora": Case("z-image", "z_image"),
    "chroma-lora": Case("chroma"),
    "qwen-full-zero3": Case("qwen-image", ranks=4),
    "flux2-dev-full-zero3": Case("flux2-dev", ranks=8),
}
CASES |= {
    f"{name}-fp8": replace(CASES[name], fp8_matmul=True)
    for name in ("flux2-klein-edit-lora", "flux2-dev-lora", "flux3-klein-lora", "qwen-2.1-lora")
}


class Bench:
    baselines: ClassVar[dict[Case, dict[str, Any]]] = {}
    """Each is measured once in a run."""

    def __init__(self, runner: Runner, name: str) -> None:
        self.runner, self.options, self.name, self.case = runner, runner.options, name, CASES[name]
        self.model, self.output = runner.models / "empty" / self.case.model, runner.outputs / name
        self.shared = {  # under the names that diffusers' scripts have for them too
            "pretrained_model_name_or_path": str(self.model),
            "instance_prompt": PROMPT,
            "output_dir": str(self.output),
            "resolution": REHEARSAL_SIDE if self.options.rehearse else 1024,
            "mixed_precision": "bf16",
            "train_batch_size": 1,
        } | ({"rank": 16} if self.case.ranks == 1 else {})

    def run(self) -> dict[str, Any]:
        shutil.rmtree(self.output, ignore_errors=True)
        self.runner.log(self.name, "baseline").unlink(missing_ok=True)  # it tells why an attempt failed
        if not (self.model / "model_index.json").exists():
            self._measure("model", "write_model", self.case.model, self.model, self.options.rehearse)
        settings = self.settings | ({"fp8_matmul": True} if self.case.fp8_matmul else {})
        result = self._measure("ours", "steps", settings, self.case.ranks, self.options.profile)
        if self.case.ranks > 1 or "error" in result:
            return result | {"ranks": self.case.ranks}
        if (in_bf16 := replace(self.case, fp8_matmul=False)) not in self.baselines:
            self.baselines[in_bf16] = self._baseline()
        name, baseline = self._script.name if self.case.script else "loop", self.baselines[in_bf16]
        return result | {"baselines": {name: baseline}, "baseline_seconds_per_step": baseline.get("seconds_per_step")}

    @property
    def settings(self) -> dict[str, Any]:
        options, photos = self.options, str(self.options.photos)
        settings = self.shared | {"instance_data_dir": photos, "work_dir": str(options.scratch / "work")}
        settings |= {"max_train_steps": STEPS, "compile": "off" if options.rehearse else "on"}
        if self.case.edits:
            settings["reference_data_dir"] = [
                str(shutil.copytree(photos, options.scratch / "before", dirs_exist_ok=True))
            ]
        return settings | ({"zero_stage": 3} if self.case.ranks > 1 else {})

    @property
    def _script(self) -> Path:
        return self.options.examples / f"train_dreambooth_lora_{self.case.script}.py"

    def _baseline(self) -> dict[str, Any]:
        """At its best: it recomputes only if memory runs out, and gives up cuDNN's attention only if that fails."""
        recompute, cudnn = False, True
        while "error" in (result := self._attempt(recompute, cudnn)):
            if "OutOfMemoryError" in self.runner.log(self.name, "baseline").read_text() and not recompute:
                recompute = True
            elif cudnn:
                cudnn = False
            else:
                break
        return result | {"gradient_checkpointing": recompute, "cudnn_attention": cudnn}

    def _attempt(self, recompute: bool, cudnn: bool) -> dict[str, Any]:
        if not self.case.script:
            return self._measure("baseline", "loop", self.settings, recompute, BASELINE_STEPS, cudnn)
        photos = self.options.photos
        flags = [f"--{name}={value}" for name, value in self.shared.items()] + ["--cache_latents", "--allow_tf32"]
        flags += [f"--dataset_name={photos}", *COLUMNS] if self.case.edits else [f"--instance_data_dir={photos}"]
        flags += ["--gradient_checkpointing"] * recompute + self.case.flags.split()
        return self._measure("baseline", "script", self._script, flags, self.settings, BASELINE_STEPS, cudnn)

    def _measure(self, label: str, function: str, *arguments: Any) -> dict[str, Any]:
        variables = rank_zero_of(self.case.ranks) if function == "steps" else {}
        return self.runner.measure(self.name, label, f"lent.{function}", *arguments, **variables)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__.splitlines()[0])
    add_options(parser, CASES)
    parser.add_argument("--examples", type=Path, required=True, help="diffusers' examples/dreambooth")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.json"))
    parser.add_argument("--profile", action="store_true", help="log one step's kernels")
    options = parser.parse_args()
    runner = Runner(options, options.results)
    for name in runner.in_time(options.names or list(CASES)):
        runner.record(name, Bench(runner, name).run())
    return runner.failed


if __name__ == "__main__":
    raise SystemExit(main())
