"""The benchmark that holds the planner to predictions made beforehand."""

import json
from pathlib import Path

import pytest

from benchmarks import predictions
from tests.plan.test_choice import plan  # noqa: F401
from trainer.job import Layout
from trainer.plan import summary

STORED = json.loads(Path(predictions.__file__).with_suffix(".json").read_text())


@pytest.fixture
def command(photos, tmp_path, monkeypatch):
    def command(*words):
        places = ["--photos", str(photos), "--scratch", str(tmp_path), "--file", str(tmp_path / "predictions.json")]
        monkeypatch.setattr("sys.argv", ["predictions", *words, *places])
        predictions.main()
        return json.loads((tmp_path / "predictions.json").read_text())

    return command


@pytest.mark.families
def test_a_prediction_is_for_the_torch_that_is_named_and_is_final_once_it_is_run(command, tmp_path):
    name = "klein-lora-zero3-offload"
    exact, rounded = (command("record", name, "--torch", version) for version in ("2.14", "2.11"))
    assert exact[name]["predicted_host_gib"] < rounded[name]["predicted_host_gib"]
    (tmp_path / "predictions.json").write_text(json.dumps({name: rounded[name] | {"measured": {}}}))
    with pytest.raises(SystemExit, match="has been run"):
        command("record", name, "--torch", "2.11")


def test_a_job_with_no_prediction_is_not_run(command):
    with pytest.raises(SystemExit, match="Record it first"):
        command("run", "flux-lora-nf4")


@pytest.mark.parametrize(("peak", "holds"), [(11.1, False), (11, True), (10.1, True), (9.9, False)])
def test_a_prediction_holds_if_it_is_at_most_a_tenth_above(peak, holds):
    prediction = {"predicted_gpu_gib": 11, "predicted_host_gib": 22, "layout": {}}
    result = {"peak_gpu_gib": peak, "peak_host_gib": 2 * peak, "layout": {}}
    measured = predictions.compared(prediction, result)["measured"]
    assert measured["gpu_holds"] == measured["host_holds"] == holds
    assert "gpu_holds" not in predictions.compared(prediction, result | {"layout": {"zero_stage": 3}})["measured"]


@pytest.mark.families
@pytest.mark.parametrize("name", [name for name, job in STORED.items() if "measured" in job])
def test_todays_prediction_is_not_below_what_was_measured(plan, monkeypatch, name):  # noqa: F811
    monkeypatch.setattr("trainer.plan.memory.PINS_EXACTLY", False)
    stored, measured = STORED[name], STORED[name]["measured"]
    job = plan(stored["model"], **predictions.SHORT | stored["settings"])
    predicted = summary.memory(job.model_copy(update={"layout": Layout(**measured["layout"])}))
    assert predicted["gpu_peak_gib"] >= measured["peak_gpu_gib"]
    assert predicted["host_peak_gib"] >= measured["peak_host_gib"]
