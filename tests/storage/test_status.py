"""What a service learns from `status --json`."""

import json
import socket
import threading
from contextlib import closing
from pathlib import Path

import pytest

from tests.harness import metrics, train
from trainer import cli
from trainer.base.storage import open_store
from trainer.state import pulse
from trainer.state.claim import claim
from trainer.state.output import METRICS, PREVIEWS, Output
from trainer.state.record import RECORD
from trainer.state.refusal import REFUSAL

from . import toy
from .launchers import wait_until


@pytest.fixture
def status(capsys):
    def status(*argv, code=0):
        capsys.readouterr()
        assert cli.main(["status", "--json", *map(str, argv)]) == code
        return json.loads(capsys.readouterr().out)

    return status


def command(settings):
    return cli.main(["train", *(f"--{name}={value}" for name, value in settings.items())])


def test_there_is_json_with_the_same_keys_whatever_happens(settings, status, tmp_path):
    output = train(**settings(rank=2))
    finished = status(output)
    assert sum(row["seconds"] for row in metrics(output)) <= finished["seconds"] + 0.05
    assert finished["gpu_seconds"] == 0 and finished["started_at"] <= finished["updated_at"]
    for argv, state in {(tmp_path / "none",): "absent", ("gs://a/b",): "unknown", (): "unknown"}.items():
        found = status(*argv, code=2)
        assert found.keys() == finished.keys() and found["state"] == state and found["cause"]

    record = (output / RECORD).read_bytes()
    assert command(settings(rank=4)) == 2
    assert status(output) == finished | {"refusal": status(output)["refusal"]}
    assert "--rank was 2" in status(output)["refusal"] and (output / RECORD).read_bytes() == record
    assert command(settings(rank=2)) == 0
    assert status(output) == finished


@pytest.mark.parametrize("mistake", [{"instance_data_dir": "/no/such/photos"}, {"rank": "many"}], ids=str)
def test_a_refusal_is_stored_until_a_job_starts(store, settings, toy_job, status, mistake):
    assert command(settings(output_dir=store.url(), **mistake)) == 2
    found = status(store.url(), code=2)
    assert found["state"] == "refused" and next(iter(mistake.values())) in found["cause"]
    with claim(toy_job(output_dir=store.url()), True, threading.Event()):
        assert command(settings(output_dir=store.url(), **mistake)) == 2
        assert (status(store.url())["state"], status(store.url())["refusal"]) == ("running", None)


@pytest.mark.parametrize(("node", "stores"), [(0, True), (1, False), (2, True)], ids=["first", "second", "unplaced"])
def test_a_launcher_leaves_the_refusal_to_the_first_if_it_can(settings, tmp_path, node, stores):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        cluster = {"main_process_ip": "127.0.0.1", "main_process_port": unused.getsockname()[1], "join_timeout": 1}
    assert command(settings(rank="many", num_machines=2, machine_rank=node, **cluster)) == 2
    assert (tmp_path / "output" / REFUSAL).exists() == stores


def test_a_refusal_leaves_a_users_folder_alone(settings, tmp_path):
    (tmp_path / "output").mkdir()
    (tmp_path / "output/thesis.tex").touch()
    assert command(settings(instance_data_dir="/no/such/photos")) == 2
    assert [file.name for file in (tmp_path / "output").iterdir()] == ["thesis.tex"]


def test_the_recommended_step_is_the_best_that_has_a_checkpoint(toy_job, status):
    job = toy_job(max_train_steps=3)
    with claim(job, True, threading.Event()):
        toy.run(job, 2, 3)
    rows = [{"step": n, "pictures": {}, "scores": {"subject_fidelity": s}} for n, s in ((1, 0.9), (2, 0.8), (3, 0.7))]
    open_store(job.settings.output_dir).write(PREVIEWS, "\n".join([*map(json.dumps, rows), '{"st']).encode())
    found = status(job.settings.output_dir)
    assert (found["recommended_step"], found["scores"], len(found["previews"])) == (2, {"subject_fidelity": 0.8}, 3)


def test_a_bucket_learns_the_step_while_the_loop_is_busy_and_time_adds_up(bucket, toy_job, status, monkeypatch):
    monkeypatch.setattr(pulse, "SECONDS", 0.05)
    job = toy_job(output_dir=bucket.url(), max_train_steps=1000)
    with claim(job, True, threading.Event()):
        for step, gpus in ((450, 8), (460, 2)):
            with closing(Output(job)) as output, pulse.pulsing(output, gpus):
                Path(output.folder, METRICS).write_text(json.dumps({"step": step}))
                wait_until(lambda step=step: status(bucket.url())["step"] == step)
    first, second = pulse.read_pulse(open_store(bucket.url())).shifts
    assert status(bucket.url())["gpu_seconds"] == pytest.approx(8 * first.seconds + 2 * second.seconds, abs=0.051)
