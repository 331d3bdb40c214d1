"""Time training on full-size architectures with random weights, each job beside its baselines.

python -m benchmarks --examples DIFFUSERS/examples/dreambooth --photos DIR --class_photos DIR [NAME ...]

With no names it runs every job.
"""

import argparse
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from .cases import CASES, CLASS_PROMPT, PEERS, PROMPT, REHEARSAL_SIDE, Baseline, Case
from .measure import import_ahead, measured_before, rank_zero_of
from .runner import Runner, add_options

PEAK_TERAFLOPS = 790
"""A large bf16 matrix product on an H100 or H200, from which the floor of a step follows."""
WHOLE_JOB, JOB_STEPS = "flux-lora", 500
"""The one job whose start and end are compared too, and the length to which its steps are extrapolated."""
OURS = "ours"


class Bench:
    baselines: ClassVar[dict[tuple[Any, ...], dict[str, Any]]] = {}

    def __init__(self, runner: Runner, name: str) -> None:
        self.runner, self.options, self.name, self.case = runner, runner.options, name, CASES[name]
        self.folder, self.model = runner.outputs / name, runner.models / self.case.model
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def run(self) -> Iterator[dict[str, Any]]:
        """The job's result, anew after each of its parts, so that one that never ends loses nothing but itself."""
        only = self.options.only
        before = measured_before(self.options.results, self.name) if only else {}
        if not (self.model / "model_index.json").exists():
            arguments = self.case.model, self.model, self.options.rehearse, None, self.options.sparse_encoders
            self._measure("model", "ours.write_model", *arguments)
        result = self._ours() if not only or OURS in only else before
        baselines = before.get("baselines", {})
        yield self._beside(result, baselines)
        for each in self._chosen() if only or "error" not in result else ():
            baselines[each.name] = self._baseline(each)
            yield self._beside(result, baselines)
        shutil.rmtree(self.folder)

    def _beside(self, result: dict[str, Any], baselines: dict[str, Any]) -> dict[str, Any]:
        first = baselines.get(self.case.baselines[0].name, {}) if self.case.baselines else {}
        return result | {"baselines": baselines, "baseline_seconds_per_step": first.get("seconds_per_step")}

    def _chosen(self) -> list[Baseline]:
        if self.options.only:
            known = {each.name: each for each in (*PEERS, *self.case.baselines)}
            return [known[name] for name in self.options.only if name in known]
        return [each for each in self.case.baselines if getattr(self.options, _checkout(each))]

    def _ours(self) -> dict[str, Any]:
        case = self.case
        settings = self._settings(case)
        if case.whole:
            result = self._measure("ours", "command.train", settings, cold=True)
            if "error" not in result:
                check = self._measure("export", "ours.check_export", settings)
                result |= {key: value for key, value in check.items() if not key.startswith(("wall", "peak"))}
                if case.samples:
                    result["sample"] = self._measure("sample", "command.sample", settings)
            shutil.rmtree(settings["output_dir"], ignore_errors=True)  # it may lie in memory that a baseline needs
            if self.options.profile:
                self._measure("profile", "ours.steps", settings | {"output_dir": str(self.folder / "again")}, 1, True)
        else:
            result = self._measure("ours", "ours.steps", settings, case.ranks, self.options.profile)
        if "error" not in result:
            result["share_of_floor"] = case.teraflop / PEAK_TERAFLOPS / result["seconds_per_step"]
        return result | ({"sparse_encoders": True} if self.options.sparse_encoders else {})

    def _settings(self, case: Case) -> dict[str, Any]:
        settings = self._inputs() | {"max_train_steps": case.steps, "work_dir": str(self.options.scratch / "work")}
        settings |= {"dino_model": "none", "clip_model": "none", "mixed_precision": "bf16"} | case.settings
        return settings | ({"resolution": REHEARSAL_SIDE, "compile": "off"} if self.options.rehearse else {})

    def _inputs(self, output: str = "ours") -> dict[str, Any]:
        """Under the names that we share with diffusers' scripts."""
        inputs: dict[str, Any] = {
            "pretrained_model_name_or_path": str(self.model),
            "instance_data_dir": str(self.options.photos),
            "instance_prompt": PROMPT,
            "output_dir": str(self.folder / output),
        }
        if self.case.prior:
            copy = shutil.copytree(self.options.class_photos, self.folder / f"{output}-class")
            inputs |= {"with_prior_preservation": True, "class_prompt": CLASS_PROMPT, "class_data_dir": str(copy)}
            inputs["num_class_images"] = len(list(copy.iterdir()))
        return inputs

    def _baseline(self, baseline: Baseline) -> dict[str, Any]:
        """Measured once in a run, however many jobs stand beside it."""
        key = (self.case.model, self.case.ranks, self.case.prior, baseline.name, baseline.flags)
        if key not in self.baselines:
            self.baselines[key] = self._measure_baseline(baseline)
        return self.baselines[key]

    def _measure_baseline(self, baseline: Baseline) -> dict[str, Any]:
        if baseline.program == "kohya":
            return self._measure_kohya(baseline)
        if not baseline.program.endswith(".py"):
            side = REHEARSAL_SIDE if self.options.rehearse else 1024
            arguments = self.model, self.case.ranks, baseline.steps, side
            return self._measure(baseline.program, f"baselines.{baseline.program}", *arguments)
        inputs = self._inputs(baseline.name).items()
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in inputs]
        flags += ["--train_batch_size=1", *shlex.split(baseline.flags)]
        flags += [f"--resolution={REHEARSAL_SIDE}"] * self.options.rehearse
        arguments = self.options.examples / baseline.program, flags, baseline.steps
        if baseline.compiled:
            return self._measure(baseline.name, "baselines.compiled_script", *arguments)
        whole, environment = self.name == WHOLE_JOB, baseline.environment
        return self._measure("baseline", "baselines.script", *arguments, whole, cold=whole, environment=environment)

    def _measure_kohya(self, baseline: Baseline) -> dict[str, Any]:
        """It reads repeats and prompt from a folder's name, and takes as many pictures in a step as we do."""
        options, folder = self.options, self.folder / baseline.name
        shutil.copytree(options.photos, folder / f"{2 * baseline.steps}_{PROMPT}", copy_function=shutil.copyfile)
        flags = [f"--train_data_dir={folder}", f"--output_dir={folder}", f"--train_batch_size={1 + self.case.prior}"]
        flags += ["--console_log_simple", *shlex.split(baseline.flags)]
        flags += [f"--resolution={REHEARSAL_SIDE}", "--t5xxl_max_token_length=16"] * options.rehearse
        import_ahead()
        arguments = options.kohya, options.kohya_libraries, self.model, flags, baseline.steps, options.rehearse
        return self._measure(baseline.name, "kohya.train", *arguments, cold=True)

    def _measure(
        self, label: str, target: str, *arguments: Any, cold: bool = False, environment: dict[str, str] | None = None
    ) -> dict[str, Any]:
        variables = environment or {}
        if environment or target in ("ours.steps", "baselines.zero3"):
            variables = variables | rank_zero_of(self.case.ranks)
        result = self.runner.measure(self.name, label, target, *arguments, cold=cold, **variables)
        if self.name == WHOLE_JOB and target in ("command.train", "baselines.script") and "steps" in result:
            extra_steps = JOB_STEPS - result["steps"]
            result[f"seconds_for_{JOB_STEPS}_steps"] = result["wall_seconds"] + extra_steps * result["seconds_per_step"]
        return result


def _checkout(baseline: Baseline) -> str:
    """The option without which it does not run."""
    return "kohya" if baseline.program == "kohya" else "examples"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__.splitlines()[0])
    add_options(parser, CASES)
    parser.add_argument("--examples", type=Path, help="diffusers' examples/dreambooth; its baselines need it")
    parser.add_argument("--kohya", type=Path, help="a checkout of kohya's sd-scripts; its baselines need it")
    parser.add_argument("--kohya_libraries", type=Path, help="what that pins, as `pip install --target` leaves it")
    parser.add_argument(
        "--only",
        type=lambda names: names.split(","),
        help=f"{OURS} and baselines by name, with commas: run just these, and add them to the job's stored result",
    )
    parser.add_argument("--class_photos", type=Path, required=True, help="six or fewer")
    parser.add_argument("--remove_models", action="store_true", help="each after the last job that needs it")
    parser.add_argument("--sparse_encoders", action="store_true", help="leave the text encoders' layers as holes")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.json"))
    parser.add_argument("--profile", action="store_true", help="log one step's kernels")
    options = parser.parse_args()
    if bool(options.kohya) != bool(options.kohya_libraries):
        parser.error("--kohya and --kohya_libraries go together")
    names = options.names or list(CASES)
    known = {each.name: each for name in names for each in (*CASES[name].baselines, *PEERS)}
    for name in set(options.only or ()) - {OURS}:
        if name not in known:
            parser.error(f"--only takes {', '.join([OURS, *known])}, not {name}")
        if not getattr(options, _checkout(known[name])):
            parser.error(f"{name} needs --{_checkout(known[name])}")

    runner = Runner(options, options.results)
    for index, name in enumerate(runner.in_time(names)):
        for result in (bench := Bench(runner, name)).run():
            runner.record(name, result)
        if options.remove_models and all(CASES[later].model != bench.case.model for later in names[index + 1 :]):
            shutil.rmtree(bench.model, ignore_errors=True)
    return runner.failed


if __name__ == "__main__":
    raise SystemExit(main())
