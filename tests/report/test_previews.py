"""Previews and `sample`, on real runs."""

import contextlib
import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.harness import train
from tests.storage.buckets import bucket, s3_server  # noqa: F401
from trainer.base.storage import open_store
from trainer.cli import main
from trainer.models import Model
from trainer.models.single_file import write_single_file
from trainer.plan.previews import preview_interval
from trainer.state.status import read_status

from .acting import attempt, show

PROMPT = "sks toy on a hill"


def previews_of(output):
    return [json.loads(line) for line in (output / "samples/previews.jsonl").read_text().splitlines()]


def pixels(path):
    return np.asarray(Image.open(path), dtype=int)


def second_preview_is_best():
    from trainer.report.reporter import Reporter

    preview = Reporter.preview

    def flattered(reporter, step, pictures, scores):
        preview(reporter, step, pictures, scores | {"subject_fidelity": float(step == 2), "photo_variety": 0.0})

    Reporter.preview = flattered


@pytest.mark.families
def test_the_best_step_is_saved_and_is_still_spared_after_a_restart_under_zero_3(settings, scoring_models):
    job = settings(rank=2, max_train_steps=5, global_batch_size=2, checkpointing_steps=3, checkpoints_total_limit=1)
    job |= {"validation_prompt": (PROMPT,), "validation_steps": 2, "num_validation_images": 2, "num_inference_steps": 1}
    job |= {"dino_model": scoring_models["dino_model"], "clip_model": "none", "before": second_preview_is_best}
    job["class_prompt"] = "a toy"  # without prior preservation, where drift is likeliest
    train(stop_at=4, **job)  # saved, but stopped before that step's preview
    train(ranks=2, zero_stage=3, **job)
    output = train(export_dtype="bf16", **job)  # with no step left, as after a kill during the export

    previews = previews_of(output)
    assert [each["step"] for each in previews] == [0, 2, 4, 5]
    assert all({"variety", "class_drift", "fixed_noise_loss"} <= each["scores"].keys() for each in previews)
    assert sorted(path.name for path in output.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]
    assert "Recommended: step 2" in (output / "report.html").read_text()


def earlier_previews_are_better_but_for_the_first():
    from trainer.report.reporter import Reporter

    preview, fidelity = Reporter.preview, {0: 0.0, 1: 0.5, 2: 0.9, 3: 0.7, 4: 0.1}
    Reporter.preview = lambda reporter, step, pictures, _: preview(
        reporter, step, pictures, {"subject_fidelity": fidelity[step]}
    )


@pytest.mark.families
def test_a_best_step_whose_upload_is_abandoned_is_not_recommended(bucket, settings, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.proxy.fault = lambda request: 503 if request.puts("checkpoint-2/") else None
    job = settings(output_dir=bucket.url(), rank=2, max_train_steps=4, checkpoints_total_limit=1, upload_timeout=0.1)
    job |= {"validation_prompt": (PROMPT,), "validation_steps": 1, "num_validation_images": 1, "num_inference_steps": 1}

    train(before=earlier_previews_are_better_but_for_the_first, dino_model="none", clip_model="none", **job)

    store = open_store(bucket.url())
    assert read_status(store).checkpoints == [1, 4]
    assert re.findall(r"Recommended: step \d", store.read("report.html").decode()) == ["Recommended: step 1"]


def test_a_step_that_beats_every_stored_one_is_worth_saving(paper_job):
    with attempt(paper_job()) as reporter:
        for step, fidelity in ((1, 0.5), (2, 0.9), (3, 0.7)):
            show(reporter, step, subject_fidelity=fidelity)
        reporter.output.stored_steps, reporter.output.saving_step = frozenset({1}), 2
        assert (reporter.history.verdict.recommended, reporter.history.best_once_saved(3)) == (1, 2)
        reporter.output.saving_step = None
        assert reporter.history.best_once_saved(3) == 3


def test_an_epoch_is_a_pass_over_the_photos_by_all_ranks(paper_job):
    assert preview_interval(paper_job(validation_epochs=3)) == 3 * 2  # five photos, four at a time


@pytest.fixture
def sample(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trainer.cli.setup_logging", lambda: None)

    def sample(*arguments, code=0):
        capsys.readouterr()
        assert main(["sample", *map(str, arguments), "--json", "--work_dir", "scratch"]) == code
        printed = capsys.readouterr()
        return printed.err if code else json.loads(printed.out)

    return sample


def transformer_only(pipeline):
    """Settings for a base that is one file with no text encoder or VAE, named by a relative path."""
    write_single_file(Model(path=pipeline, source="", family="flux"), Path("flux.safetensors"))
    return {"pretrained_model_name_or_path": "flux.safetensors", "base_pipeline": os.path.relpath(pipeline)}


def follow_the_card(output, seed):
    """Do as it says, in the output, but on the CPU and from a seed."""
    code = (output / "README.md").read_text().split("```")[1].removeprefix("python")
    code = code.replace("'cuda'", "'cpu'").replace(".bfloat16", ".float32").replace(".float16", ".float32")
    with contextlib.chdir(output):
        for command in re.findall("^# First: dreamfleet (.*)", code, re.MULTILINE):
            assert main([*shlex.split(command), "--work_dir", "scratch"]) == 0
        exec(code.replace("pipe(", f"pipe(generator=torch.Generator().manual_seed({seed}),"), {})
    return output / "picture.png"


def test_class_images_previews_and_their_loss_are_the_same_when_made_several_at_a_time(settings, tmp_path):
    def made(at_once):
        job = {"validation_prompt": (PROMPT,), "num_validation_images": 2, "max_train_steps": 1, "rank": 2}
        job |= {"with_prior_preservation": True, "class_prompt": "a toy", "num_class_images": 4}
        job |= {"class_data_dir": str(folder := tmp_path / f"class-{at_once}"), "sample_batch_size": at_once}
        output = train(**settings("sdxl", f"by-{at_once}", **job))
        first = previews_of(output)[0]
        files = [*sorted(folder.iterdir()), *(output / name for row in first["pictures"].values() for name in row)]
        return np.array(list(map(pixels, files))), first["scores"]["fixed_noise_loss"]

    (alone, loss), (together, joint_loss) = made(1), made(3)
    assert len(np.unique(alone, axis=0)) == 8 and np.abs(alone - together).max() <= 1
    assert joint_loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("kind", "method"), [("flux", "lora"), ("sd", "full")])
def test_sample_and_the_cards_code_reproduce_the_last_preview(
    settings, miniature, scoring_models, sample, kind, method
):
    changes = {"validation_prompt": (PROMPT,), "num_validation_images": 2, "learning_rate": 1e-2, **scoring_models}
    changes |= transformer_only(miniature(kind)) if kind == "flux" else {}
    output = train(**settings(kind, method=method, **changes))
    first, last = ([pixels(output / name) for name in each["pictures"][PROMPT]] for each in previews_of(output))
    scores = previews_of(output)[-1]["scores"]

    made = sample(output, "--prompt", PROMPT, "--num_images", 2, "--score")
    assert np.abs(np.subtract(list(map(pixels, made["pictures"][PROMPT])), last)).max() <= 1
    assert np.abs(np.subtract(first, last)).max() > 10
    assert made["scores"] == pytest.approx(
        {name: scores[name] for name in scores.keys() - {"fixed_noise_loss"}}, abs=0.01
    )
    assert sample(output, "--score", "samples")["scores"] == made["scores"]

    [again] = sample(output, "--prompt", PROMPT, "--num_images", 1, "--seed", 5)["pictures"][PROMPT]
    assert again == "samples/0003-sks-toy-on-a-hill.png"
    assert np.abs(pixels(follow_the_card(output, seed=5)) - pixels(again)).max() <= 1


def test_sample_refuses_what_it_cannot_do_and_says_why(settings, sample, photos):
    job = settings("sd", rank=2, dino_model="none", clip_model="none")
    output = train(stop_at=1, **job)
    assert "is stopped, not finished" in sample(output, "--prompt", PROMPT, code=2)
    train(**job)
    Path("broken").mkdir()
    Path("broken/half.png").write_bytes(next(photos.iterdir()).read_bytes()[:200])
    assert "is not the output of a run" in sample("elsewhere", "--prompt", PROMPT, code=2)
    assert "Give --prompt" in sample(output, code=2)
    assert "base model" in sample(output, "--prompt", PROMPT, "--pretrained_model_name_or_path", "gone", code=2)
    assert "multiples of" in sample(output, "--prompt", PROMPT, "--width", 33, code=2)
    assert "Set --dest to a writable folder" in sample(output, "--prompt", PROMPT, "--dest", "broken/half.png", code=2)
    assert "no pictures in nowhere" in sample(output, "--score", "nowhere", code=2)
    assert "half.png" in sample(output, "--score", "broken", code=2)
    assert "--dino_model" in sample(output, "--score", photos, code=2)
