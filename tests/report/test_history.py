import json
import math
import shutil
from pathlib import Path

import boto3
import pytest
from moto import mock_aws

from trainer.base.errors import BadInput
from trainer.report import trackers

from .acting import attempt, show, take_steps


def strictly(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def rows(job, name="metrics.jsonl"):
    return strictly(Path(job.settings.output_dir, name).read_text())


def test_a_step_is_readable_at_once_and_is_json_even_when_not_finite(paper_job):
    job = paper_job()
    with attempt(job) as reporter:
        reporter.step(1, {"loss": math.nan, "grad_norm": math.inf, "lr": 1e-4})
        assert rows(job) == [{"step": 1, "loss": None, "grad_norm": None, "lr": 1e-4}]
        show(reporter, 1, fixed_noise_loss=math.nan, variety=0.5)
        assert rows(job, "samples/previews.jsonl")[0]["scores"] == {"variety": 0.5}


@pytest.mark.parametrize("tail", [b"", b'{"step": 6, "lo', b"\0\0\0\0", b'{"step": 6, "x": "\xc3'])
def test_replayed_steps_appear_once_whatever_a_kill_left(paper_job, tail):
    job = paper_job()
    with attempt(job) as reporter:
        take_steps(reporter, 1, 5, loss=1.0)
        show(reporter, 3)
        show(reporter, 5)
    with Path(job.settings.output_dir, "metrics.jsonl").open("ab") as file:
        file.write(tail)
    with attempt(job, start_step=3) as reporter:
        take_steps(reporter, 4, 6, loss=2.0)
    assert [(row["step"], row["loss"]) for row in rows(job)] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    assert [row["step"] for row in rows(job, "samples/previews.jsonl")] == [3]


@mock_aws
def test_a_bucket_keeps_the_whole_story_when_the_disk_is_wiped(paper_job, monkeypatch):
    monkeypatch.setattr("trainer.base.storage.rate_limit.WRITE_INTERVAL", 0)
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="runs")
    job = paper_job(output_dir="s3://runs/toy", report_to="tensorboard")
    with attempt(job) as reporter:
        take_steps(reporter, 1, 4)
        show(reporter, 2, subject_fidelity=0.9)
    shutil.rmtree(job.work_dir)
    with attempt(job, start_step=3, state="finished") as reporter:
        take_steps(reporter, 4, 6)
        show(reporter, 6, subject_fidelity=0.8)
        reporter.finish([])

    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="runs")["Contents"]]
    stored = {key.removeprefix("toy/"): s3.get_object(Bucket="runs", Key=key)["Body"].read() for key in keys}
    assert [row["step"] for row in strictly(stored["metrics.jsonl"])] == [1, 2, 3, 4, 5, 6]
    first, second = strictly(stored["attempts.jsonl"])
    assert (first["step"], second["step"], first["run_id"]) == (0, 3, second["run_id"])
    assert {"README.md", "samples/step-000002/0-1.png", "samples/step-000006/0-0.png"} <= stored.keys()
    assert len([name for name in stored if name.startswith("logs/events.out.tfevents")]) == 2
    assert b'alt="Step 2, seed 2"' in stored["report.html"]
    assert b"dreamfleet export s3://runs/toy/checkpoint-2 " in stored["report.html"]


def test_tensorboard_reads_scalars_and_previews_with_replayed_steps_once(paper_job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = paper_job(report_to="tensorboard")
    with attempt(job) as reporter:
        take_steps(reporter, 1, 4, loss=1.0)
        show(reporter, 2, subject_fidelity=0.75)
    with attempt(job, start_step=2) as reporter:
        take_steps(reporter, 3, 5, loss=2.0)
    board = EventAccumulator(f"{job.settings.output_dir}/logs").Reload()
    assert [(each.step, each.value) for each in board.Scalars("train/loss")] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert [(each.step, each.value) for each in board.Scalars("scores/subject_fidelity")] == [(2, 0.75)]
    assert [each.step for each in board.Images("previews")] == [2]


def test_a_logging_dir_that_cannot_be_written_is_refused_before_training(paper_job, tmp_path):
    (tmp_path / "file").touch()
    for location in ("s3://runs/logs", str(tmp_path / "file/logs")):
        with pytest.raises(BadInput, match="--logging_dir"):
            trackers.check(paper_job(report_to="tensorboard", logging_dir=location).settings)
