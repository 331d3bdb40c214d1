"""Predicted times against those in benchmarks/results.json."""

import json
from pathlib import Path

import pytest

from benchmarks import batch, families, jobs, predictions, sdxl_job
from benchmarks.cases import CASES
from tests.plan.test_choice import MEASURED, plan  # noqa: F401
from tests.plan.test_families import plan_of_family  # noqa: F401
from trainer import cli
from trainer.job import Layout
from trainer.plan.duration import predict
from trainer.plan.step_time import step_seconds
from trainer.plan.workload import Workload

PREDICTIONS = json.loads(Path(predictions.__file__).with_suffix(".json").read_text())


def has_a_prediction(result):
    """There is none where DeepSpeed offloads."""
    layout = Layout(**result["layout"])
    return not (layout.zero_stage and (layout.offload_optimizer or layout.offload_parameters))


def assert_within_15_percent(job, result):
    job = job.model_copy(update={"layout": Layout(**result["layout"])})
    assert step_seconds(job, Workload.of_job(job)) == pytest.approx(result["seconds_per_step"], rel=0.15)


@pytest.mark.parametrize("name", [name for name in MEASURED if name in CASES and has_a_prediction(MEASURED[name])])
def test_a_step_is_predicted_within_15_percent(plan, tmp_path, name):  # noqa: F811
    case = CASES[name]
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "class_data_dir": str(tmp_path / "class")}
    job = plan(case.model, slots=(case.ranks,), **{"gpu_memory": 139} | case.settings | (prior if case.prior else {}))
    assert_within_15_percent(job, MEASURED[name])


@pytest.mark.families
@pytest.mark.parametrize("name", [name for name in MEASURED if name in families.CASES])
def test_a_familys_step_is_predicted_within_15_percent(plan_of_family, name):  # noqa: F811
    assert_within_15_percent(plan_of_family(name), MEASURED[name])


@pytest.mark.families
@pytest.mark.parametrize("name", [name for name, each in PREDICTIONS.items() if has_a_prediction(each)])
def test_a_step_on_a_small_card_is_predicted_within_15_percent(plan, name):  # noqa: F811
    recorded = PREDICTIONS[name]
    assert_within_15_percent(plan(recorded["model"], **recorded["settings"]), recorded["measured"])


@pytest.fixture
def assert_predicted_part_by_part(full_size, tmp_path, capsys):
    def check(name, model, *flags):
        places = [f"--pretrained_model_name_or_path={full_size(model)}", f"--work_dir={tmp_path}"]
        assert cli.main(["plan", "--json", "--gpu_memory=79", *places, *flags]) == 0
        planned, measured = json.loads(capsys.readouterr().out), MEASURED[name]
        predicted = planned["seconds"]
        assert measured["peak_gpu_gib"] <= planned["memory"]["gpu_peak_gib"] <= 1.1 * measured["peak_gpu_gib"]
        assert sum(predicted.values()) == pytest.approx(measured["seconds"], rel=0.15)
        assert predicted == pytest.approx(measured["parts"], rel=0.15, abs=0.5)  # a job logs whole seconds

    return check


@pytest.mark.parametrize("name", ["flux-job", "flux-job-cold"])
def test_the_whole_flux_job_is_predicted_part_by_part(assert_predicted_part_by_part, photos, tmp_path, name):
    flags = [f"--config={jobs.EXAMPLE}", f"--instance_data_dir={jobs.mixed_shapes(photos, tmp_path / 'in')}"]
    assert_predicted_part_by_part(name, "flux", *flags, "--max_train_steps=200")


def test_the_whole_sdxl_job_is_predicted_part_by_part(assert_predicted_part_by_part, photos, tmp_path):
    flags = [f"--config={sdxl_job.EXAMPLE}", f"--instance_data_dir={photos}", "--center_crop"]  # its photos were square
    flags += ["--with_prior_preservation", f"--class_data_dir={tmp_path / 'class'}", "--class_prompt=a dog"]
    flags += ["--num_class_images=32", "--validation_steps=100"]
    assert_predicted_part_by_part("sdxl-job", "sdxl", *flags)


def test_compiled_blocks_are_compiled_again_for_the_first_picture(plan):  # noqa: F811
    job = {"rank": 16, "compile": "on", "fp8_matmul": True, "export_prompt": ("sks",)}
    one, four = (predict(plan("flux", 79, **job, export_num_images=count))["pictures"] for count in (1, 4))
    each = MEASURED["flux-picture-fp8"]["seconds"]
    assert (four - one) / 3 == pytest.approx(each, rel=0.15)
    assert one > 2 * each


def test_a_short_compiled_job_in_fp8_is_predicted_part_by_part(plan, photos, tmp_path):  # noqa: F811
    job = {"rank": 16, "compile": "on", "fp8_matmul": True, "export_prompt": ("sks",), "max_train_steps": 8}
    planned = plan("flux", 79, **job, instance_data_dir=str(jobs.mixed_shapes(photos, tmp_path / "in")))
    assert predict(planned) == pytest.approx(MEASURED["flux-picture-fp8"]["parts"], rel=0.15, abs=0.5)


def test_a_step_at_three_resolutions_is_predicted_within_15_percent(plan):  # noqa: F811
    job = plan("flux", 79, rank=16, resolution=1024, smaller_resolutions=(512, 768), max_train_steps=60)
    assert step_seconds(job, Workload.of_job(job)) == pytest.approx(
        MEASURED["flux-mixed"]["seconds_per_step"], rel=0.15
    )


def test_the_plan_of_a_batch_totals_its_runs_and_one_start(full_size, photos, tmp_path, capsys):
    shared = {"pretrained_model_name_or_path": full_size("flux"), "instance_data_dir": str(photos), "rank": 16}
    shared |= {
        "instance_prompt": "sks",
        "gpu_memory": 79,
        "work_dir": str(tmp_path),
        "output_dir": "o{max_train_steps}",
    }
    (tmp_path / "runs.yaml").write_text(json.dumps(shared | {"sweep": {"max_train_steps": [100, 300]}}))
    assert cli.main(["plan", str(tmp_path / "runs.yaml"), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    short, long = (run["seconds"] for run in planned["runs"])
    assert long["steps"] - short["steps"] == pytest.approx(
        200 * MEASURED["flux-job-cold"]["seconds_per_step"], rel=0.15
    )
    assert planned["gpu_seconds"] == pytest.approx(sum(short.values()) + sum(long.values()) - long["start"], abs=0.1)


@pytest.mark.families
def test_flux_batch_is_predicted_within_15_percent(full_size, photos, tmp_path, capsys):
    runs = batch._runs(Path(full_size("flux")), photos, tmp_path)
    (tmp_path / "runs.yaml").write_text(json.dumps({"runs": runs, "gpu_memory": 79, "work_dir": str(tmp_path)}))
    assert cli.main(["plan", str(tmp_path / "runs.yaml"), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["gpu_seconds"] == pytest.approx(MEASURED["flux-batch"]["seconds"], rel=0.15)
