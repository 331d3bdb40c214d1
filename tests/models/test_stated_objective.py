"""Whether a UNet predicts noise or velocity: read from a file, overridden by a flag, and written into exports."""

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import empty

from tests.harness import metrics, train
from tests.models.stock import edit_json, exported, opened, pipeline
from trainer.base.errors import BadInput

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
