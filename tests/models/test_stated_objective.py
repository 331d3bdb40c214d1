"""Whether a UNet predicts noise or velocity: read from a file, overridden by a flag, and written into exports."""

import json
import re
import shlex

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import empty

from tests.harness import job_for, metrics, train
from tests.models.stock import edit_json, exported, opened, pipeline
from trainer import cli
from trainer.base.errors import BadInput
from trainer.report.usage import loading_code
from trainer.state.identity import recipe_changes
from trainer.state.manifest import Manifest
from trainer.state.record import RECORD

KEY = "modelspec.prediction_type"


def predicts(model):
    return model.config("scheduler").get("prediction_type", "epsilon")


def header(file):
    return safe_open(file, "pt").metadata()


def test_the_flag_wins_over_the_mark_and_the_mark_over_the_header(miniature, tmp_path):
    exported(miniature("sd"), {}, tmp_path / "out", export_single_file=True)
    assert header(tmp_path / "out/model.safetensors")[KEY] == "epsilon"
    tensors, file = load_file(tmp_path / "out/model.safetensors"), tmp_path / "tuned.safetensors"
    for metadata, marks, flag, expected in [
        ({KEY: "v"}, {}, None, "v_prediction"),
        ({"modelspec.predict_key": "v"}, {}, None, "v_prediction"),
        ({KEY: "epsilon"}, {"v_pred": empty(0)}, None, "v_prediction"),
        ({KEY: "v"}, {"v_pred": empty(0)}, "epsilon", "epsilon"),
        ({KEY: "x0"}, {}, "v_prediction", "v_prediction"),
        ({}, {}, None, "epsilon"),
    ]:
        save_file(tensors | marks, file, metadata)
        for weights in (False, True):
            assert (
                predicts(opened(file, tmp_path, weights, base_pipeline=miniature("sd"), prediction_type=flag))
                == expected
            )
    save_file(tensors, file, {KEY: "x0"})
    with pytest.raises(BadInput, match="predicts the x0"):
        opened(file, tmp_path, base_pipeline=miniature("sd"))
    with pytest.raises(BadInput, match="flow model"):
        opened(miniature("flux"), tmp_path, prediction_type="epsilon")


def test_the_flag_trains_as_a_scheduler_that_says_so_and_exports_carry_it(settings, copy_of):
    twin = copy_of("sd")
    edit_json(twin / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    clean = train(**settings("sd", "clean", pretrained_model_name_or_path=str(twin), max_train_steps=1))
    told = train(**settings("sd", prediction_type="v_prediction", export_single_file=True, max_train_steps=1))
    assert metrics(told)[0]["loss"] == metrics(clean)[0]["loss"]
    assert pipeline(told).scheduler.config.prediction_type == "v_prediction"
    assert header(told / "model.safetensors")[KEY] == "v"


def test_the_cards_code_fetches_a_base_that_predicts_what_the_lora_learnt(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = loading_code(job_for(**settings("sd", rank=2, prediction_type="v_prediction")), "result")
    (command,) = re.findall("^# First: dreamfleet (.*)", code, re.MULTILINE)
    fetch = [*shlex.split(command), "--work_dir", "scratch"]
    assert cli.main(fetch) == cli.main(fetch) == 0
    assert "from_pretrained('base'" in code and pipeline("base").scheduler.config.prediction_type == "v_prediction"
    assert cli.main([*fetch, "--prediction_type", "epsilon"]) == 2
    assert "for v_prediction, not epsilon" in capsys.readouterr().err


def test_a_run_from_before_headers_were_read_never_changes_its_objective_in_silence(settings, miniature, tmp_path):
    exported(miniature("sd"), {}, tmp_path / "out", export_single_file=True)
    file = tmp_path / "tuned.safetensors"
    save_file(load_file(tmp_path / "out/model.safetensors"), file, {KEY: "v"})
    job = settings("sd", pretrained_model_name_or_path=str(file), base_pipeline=str(miniature("sd")), max_train_steps=1)
    output = train(**job, prediction_type="epsilon")
    stored, record = output / "checkpoint-1/manifest.json", json.loads((output / RECORD).read_text())
    manifest = Manifest.decode(stored.read_bytes(), "")
    assert not recipe_changes(manifest.settings | {"prediction_type": None}, job_for(**job))
    del manifest.settings["prediction_type"], record["settings"]["prediction_type"]
    stored.write_bytes(manifest.encode())
    edit_json(output / RECORD, **record)

    assert "--prediction_type epsilon keeps" in recipe_changes(manifest.settings, job_for(**job))["prediction_type"]
    with pytest.raises(BadInput, match="it was trained for epsilon"):
        train(**job)
    train(**job, prediction_type="epsilon")
    assert cli.main(["export", str(output), str(tmp_path / "again"), "--work_dir", job["work_dir"]]) == 0
    assert pipeline(tmp_path / "again").scheduler.config.prediction_type == "epsilon"
