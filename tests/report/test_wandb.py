"""The real client, offline and against a stand-in on loopback."""

import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import metrics, train
from trainer.base.errors import BadInput
from trainer.report import trackers
from trainer.report.trackers import wandb as tracker

from .acting import attempt, show, take_steps
from .wandb_stand_in import StandIn, fields, read_records

SECRETS = {
    "WANDB_API_KEY": "0123456789abcdef0123456789abcdef01234567",
    "SLURM_JWT": "secret-of-the-scheduler",
    "HF_TOKEN": "hf_secret_of_the_hub",
    "AWS_SECRET_ACCESS_KEY": "secret-of-the-bucket",
}


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        variables = {
            "WANDB_BASE_URL": server.url,
            "WANDB_MODE": "online",
            "WANDB_CONFIG_DIR": str(tmp_path),
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": server.url,  # the only other host that the client knows of
            "NETRC": str(tmp_path / "netrc"),
            "no_proxy": "127.0.0.1",
        }
        for name, value in (variables | SECRETS).items():
            monkeypatch.setenv(name, value)
        patient = dict.fromkeys(tracker.LIMITS, 200) | {"retry": 0.1}  # a busy machine is no outage
        monkeypatch.setattr(tracker, "LIMITS", patient)
        yield server
        server.closed.set()
        server.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def kept_runs(job):
    return [read_records(file) for file in sorted(Path(job.settings.output_dir).glob("wandb/*/*.wandb"))]


def of_kind(records, kind):
    return [getattr(record, kind) for record in records if record.WhichOneof("record_type") == kind]


def losses(rows):
    return [(row["step"], row["loss"]) for row in rows if "loss" in row]


def history(records):
    return [fields(each.item) for each in of_kind(records, "history")]


def stop_and_replay(job, meanwhile=lambda: None):
    with attempt(job) as reporter:
        take_steps(reporter, 1, 3, loss=1.0)
        meanwhile()
    shutil.rmtree(job.work_dir)
    time.sleep(1 - time.time() % 1)  # W&B names a run's folder by the second, and no real restart is faster
    with attempt(job, start_step=2, state="finished") as reporter:
        take_steps(reporter, 3, 4, loss=2.0)
        show(reporter, 4, subject_fidelity=0.75)
        reporter.finish(["model_index.json"])


def test_offline_files_reach_the_output_as_one_run_across_a_restart(paper_job, server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    job = paper_job(report_to="wandb")
    stop_and_replay(job)

    first, second = kept_runs(job)
    runs = [of_kind(records, "run")[0] for records in (first, second)]
    assert runs[0].run_id == runs[1].run_id
    assert losses(history(first) + history(second)) == [(1, 1), (2, 1), (3, 1), (3, 2), (4, 2)]
    assert [of_kind(records, "exit")[0].exit_code for records in (first, second)] == [75, 0]
    assert any(metric.step_metric == "step" for metric in of_kind(second, "metric"))
    config = fields(runs[0].config.update)
    assert (config["instance_prompt"], config["cluster"]["ranks"]) == ("a photo of sks toy", 4)
    assert history(second)[-1]["scores/subject_fidelity"] == 0.75
    summary = fields(item for each in of_kind(second, "summary") for item in each.update)
    assert (summary["export"], summary["recommended_step"], summary["restarts"]) == (job.settings.output_dir, 4, 1)

    output = Path(job.settings.output_dir)
    assert len(list(output.glob("wandb/*/files/media/images/*.png"))) == 2
    stored = b"".join(file.read_bytes() for file in output.rglob("*") if file.is_file())
    assert not [name for name, secret in SECRETS.items() if secret.encode() in stored]
    assert not server.received

    monkeypatch.setenv("WANDB_MODE", "online")
    upload = [sys.executable, "-m", "wandb", "sync", *sorted(output.glob("wandb/*-run-*"))]
    subprocess.run(upload, cwd=job.work_dir, stdin=subprocess.DEVNULL, check=True)
    assert losses(map(json.loads, server.history)) == [(1, 1), (2, 1), (3, 1), (3, 2), (4, 2)]


def test_online_an_outage_and_a_restart_leave_one_run_with_every_step(paper_job, server, caplog):
    def recover():
        wait_until(lambda: "W&B cannot be reached" in caplog.text)
        server.state = "up"
        wait_until(lambda: server.runs)

    server.state = "failing"
    job = paper_job(report_to="wandb")
    stop_and_replay(job, recover)
    assert len(set(filter(None, server.runs))) == 1
    assert losses(map(json.loads, server.history)) == [(1, 1), (2, 1), (3, 1), (3, 2), (4, 2)]
    sent = b"".join(body for _, body in server.received)
    assert not [name for name, secret in SECRETS.items() if secret.encode() in sent]
    assert not [path for path, _ in server.received if "meta" in path]
    assert not kept_runs(job)


def wait_for_ever():
    tracker.LIMITS |= {"retry": 10**6, "last_resort": 10**6}


def test_training_waits_for_no_retry_while_the_server_is_down_and_the_run_is_kept(settings, server):
    server.state = "failing"
    output = train(before=wait_for_ever, **settings(rank=2, report_to="wandb"))
    [records] = map(read_records, output.glob("wandb/*/*.wandb"))
    assert losses(history(records)) == losses(metrics(output))
    assert {"instance_loss", "lr", "grad_norm", "images_per_second"} <= history(records)[-1].keys()
    assert [path for path, _ in server.received] == ["/healthz"]


def test_a_run_that_the_server_refuses_is_kept(paper_job, server, caplog):
    server.state = "refusing"
    job = paper_job(report_to="wandb")
    with attempt(job) as reporter:
        take_steps(reporter, 1, 2)
    assert [row["step"] for records in kept_runs(job) for row in history(records)] == [1, 2]
    assert "401" in caplog.text


def test_a_server_that_falls_silent_does_not_hold_up_the_end(paper_job, server, caplog):
    caplog.set_level(logging.INFO, "trainer")
    tracker.LIMITS["finish"] = 1
    job = paper_job(report_to="wandb")
    with attempt(job, state="finished") as reporter:
        wait_until(lambda: "W&B run:" in caplog.text)
        server.state = "silent"
        take_steps(reporter, 1, 3)
    [records] = kept_runs(job)
    assert len(history(records)) == 3
    assert "did not finish" not in caplog.text


@pytest.mark.parametrize(("blow", "notice"), [(signal.SIGSTOP, "did not finish"), (signal.SIGKILL, "ended early")])
def test_training_outlives_a_client_that_hangs_or_dies(paper_job, caplog, blow, notice):
    if blow == signal.SIGSTOP:
        tracker.LIMITS["last_resort"] = 0.1
    with attempt(paper_job(report_to="wandb")) as reporter:
        client = reporter._trackers[0]._client
        os.kill(client.pid, blow)
        take_steps(reporter, 1, 2000)  # more than a pipe holds
    assert notice in caplog.text
    assert client.poll() is not None


def terminate_client_and_service(reporter):
    """As Slurm does, which signals every process of a job."""
    client = psutil.Process(reporter._trackers[0]._client.pid)
    for process in (client, *client.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):  # a child that the client has just waited for
            process.terminate()


@pytest.mark.families
def test_sigterm_to_every_process_loses_no_row_and_marks_the_run_preempted(paper_job, server, monkeypatch):
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.1")
    job = paper_job(report_to="wandb")
    with attempt(job, state="failed") as reporter:  # so that the server has rows which are not this attempt's
        take_steps(reporter, 1, 2)
    shutil.rmtree(job.work_dir)
    with attempt(job, start_step=2) as reporter:
        take_steps(reporter, 3, 4)
        wait_until(lambda: len(server.history) == 4)
        take_steps(reporter, 5, 6)
        terminate_client_and_service(reporter)
        take_steps(reporter, 7, 7)
    assert [step for step, _ in losses(map(json.loads, server.history))] == [1, 2, 3, 4, 5, 6, 7]
    assert (server.preempting, server.exit_code) == (True, 75)
    assert not kept_runs(job)


def test_sigterm_to_every_process_leaves_one_whole_offline_run(paper_job, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "trainer")
    monkeypatch.setenv("WANDB_MODE", "offline")
    job = paper_job(report_to="wandb")
    with attempt(job) as reporter:
        take_steps(reporter, 1, 3)
        wait_until(lambda: "is kept in the output" in caplog.text)
        assert reporter._trackers[0].flush()
        terminate_client_and_service(reporter)
    [records] = kept_runs(job)
    assert [row["step"] for row in history(records)] == [1, 2, 3]
    assert of_kind(records, "preempting") and of_kind(records, "exit")[0].exit_code == 75


def test_disabled_mode_records_nothing_and_warns_of_nothing(paper_job, server, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    job = paper_job(report_to="wandb")
    with attempt(job) as reporter:
        take_steps(reporter, 1, 2)
    assert "W&B" not in caplog.text
    assert not kept_runs(job) and not server.received


def test_a_missing_key_is_caught_before_training(paper_job, server, monkeypatch, tmp_path):
    settings = paper_job(report_to="all").settings
    trackers.check(settings)
    monkeypatch.setenv("WANDB_API_KEY", "not a key!")
    with pytest.raises(BadInput, match="unusable") as refusal:
        trackers.check(settings)
    assert "not a key!" not in str(refusal.value)
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(BadInput, match="no API key"):
        trackers.check(settings)
    with monkeypatch.context() as offline:
        offline.setenv("WANDB_MODE", "offline")
        trackers.check(settings)
    machine = server.url.removeprefix("http://")
    (tmp_path / "netrc").write_text(f"machine {machine}\n  login user\n  password {SECRETS['WANDB_API_KEY']}\n")
    trackers.check(settings)
    assert not server.received
