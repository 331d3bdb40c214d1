"""The launcher's checks of an output, the lease on it, and `status`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from trainer import cli
from trainer.base.errors import BadInput, Failure, Stopped
from trainer.base.storage import open_store
from trainer.state import lease
from trainer.state.claim import claim as claim_output
from trainer.state.record import RECORD, Holder, Record, read_record
from trainer.train.cache import Cache

from . import toy
from .launchers import wait_until


def claim(job, stop=None):
    return claim_output(job, True, stop or threading.Event())


def finish(job):
    with claim(job) as claimed:
        if not claimed.finished:
            toy.run(job, job.settings.max_train_steps)
            open_store(job.settings.output_dir).write("model_index.json", b"{}")
        return claimed.finished


def end_with(job, error):
    with pytest.raises(type(error)), claim(job):
        raise error


def hold_elsewhere(store, **changes):
    holder = Holder.this_process("theirs", 20).model_copy(update={"host": "node-7", "pid_space": "far"} | changes)
    store.write(RECORD, Record(run="run", state="running", attempt=9, holder=holder).encode())


@pytest.fixture
def clock(monkeypatch):
    """The waiting side's time. `clock.meanwhile()` is called at each of its pauses."""

    def sleep(seconds):
        clock.now += 4 * seconds
        clock.meanwhile()

    clock = SimpleNamespace(
        now=0, monotonic=lambda: clock.now, time=lease.time.time, sleep=sleep, meanwhile=lambda: None
    )
    monkeypatch.setattr(lease, "time", clock)
    return clock


@pytest.fixture
def status(capsys):
    def status(store):
        capsys.readouterr()
        assert cli.main(["status", store.url(), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        return found["state"], found["step"], found["checkpoints"]

    return status


def test_a_finished_run_is_left_alone_until_more_is_asked_of_it(store, toy_job):
    def job(steps, **changes):
        return toy_job(output_dir=store.url(), max_train_steps=steps, **changes)

    assert not finish(job(3))
    before = store.list()
    assert all([finish(job(3)), finish(job(3, sample_batch_size=2, checkpointing_steps=7))])
    changes = {"learning_rate": 0.5, "instance_prompt": "a zwx toy", "train_batch_size": 2, "global_batch_size": 4}
    for name, value in changes.items():
        with pytest.raises(BadInput, match=f"--{name} was .* and is now .*{value}.* another --output_dir"):
            finish(job(3, export_dtype="fp16", **{name: value}))
    with pytest.raises(BadInput, match="--max_train_steps was 3 and is now 2"):
        finish(job(2))
    assert store.list() == before
    assert not finish(job(4))
    assert not finish(job(4, export_dtype="fp16"))


def test_a_finished_run_takes_its_batch_in_other_passes_than_the_planner_chose(toy_job):
    finish(toy_job(global_batch_size=4, train_batch_size=4))
    assert finish(toy_job(gradient_accumulation_steps=4))
    with pytest.raises(BadInput, match="--train_batch_size was 4 and is now 1"):
        finish(toy_job(gradient_accumulation_steps=2))
    assert finish(toy_job(ranks=2, gradient_accumulation_steps=2))
    with pytest.raises(BadInput, match="--train_batch_size was 4 and is now 2"):
        finish(toy_job(ranks=2, train_batch_size=2, gradient_accumulation_steps=2))


def test_a_finished_run_takes_moved_photos_and_refuses_others(toy_job, photos, tmp_path):
    fewer = shutil.copytree(photos, tmp_path / "fewer")
    finish(toy_job())
    shutil.rmtree(tmp_path / "output/checkpoint-10000")
    assert finish(toy_job(instance_data_dir=str(fewer)))
    next(fewer.iterdir()).unlink()
    with pytest.raises(BadInput, match="other photos"):
        finish(toy_job(instance_data_dir=str(fewer)))


def test_another_job_is_refused_with_the_difference_named(toy_job, miniature, tmp_path):
    finish(toy_job(rank=4))
    store = open_store(tmp_path / "output")
    before = store.list()
    others = {
        "--method was lora and is now full": {},
        "--rank was 4 and is now 8": {"rank": 8},
        "--lora_alpha was 4 and is now 16": {"rank": 4, "lora_alpha": 16},
        "--lora_layers was .* and is now to_q": {"rank": 4, "lora_layers": "to_q"},
        "--train_text_encoder was False": {"rank": 4, "train_text_encoder": True},
        "base model .* has other weights": {"rank": 4, "pretrained_model_name_or_path": str(miniature("sd2-v"))},
    }
    for words, changes in others.items():
        with pytest.raises(BadInput, match=words):
            finish(toy_job(**changes))
    assert store.list() == before


def test_an_attempt_that_saved_nothing_does_not_bind_the_output(toy_job):
    end_with(toy_job(), Failure("out of memory"))
    assert not finish(toy_job(rank=4))


def test_a_model_or_a_run_is_never_started_over_silently(toy_job, tmp_path):
    store = open_store(tmp_path / "output")
    finish(toy_job(max_train_steps=3))
    store.delete(store.list("checkpoint-"))
    assert finish(toy_job(max_train_steps=3))
    with pytest.raises(BadInput, match="had reached step 3"):
        finish(toy_job(max_train_steps=4))
    store.delete([RECORD])
    with pytest.raises(BadInput, match="holds a model"):
        finish(toy_job())


def test_attempts_that_gain_nothing_end_with_the_last_cause(toy_job):
    job = toy_job(max_idle_restarts=2)
    end_with(job, Failure("first"))
    with pytest.raises(Stopped), claim(job):
        toy.run(job, 1)
        raise Stopped("gained a step")
    end_with(job, Failure("second"))
    end_with(job, Failure("no memory"))
    with pytest.raises(BadInput, match=r"last 2 attempts all began at step 1.*no memory"):
        finish(job)
    assert not finish(job)


def gain_a_class_image(job, number):
    Image.new("RGB", (32, 32), (number, 0, 0)).save(Path(job.settings.class_data_dir, f"{number}.png"))


def gain_a_latent(job, number):
    Cache(job.cache_dir / "latents")._write({str(number): b""})


def gain_a_preview(job, number):
    rows = "".join(f'{{"step": {step}}}\n' for step in range(number + 2))
    open_store(job.settings.output_dir).write("samples/previews.jsonl", rows.encode())


@pytest.mark.parametrize("gain", [gain_a_class_image, gain_a_latent, gain_a_preview])
def test_an_attempt_that_gains_anything_lasting_is_not_idle(toy_job, tmp_path, gain):
    (tmp_path / "class").mkdir()
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "class_data_dir": str(tmp_path / "class")}
    job = partial(toy_job, max_idle_restarts=2, **prior)
    toy.run(job(), 9)
    for number in range(3):
        end_with(job(), Stopped("preempted"))
        gain(job(), number)
    for _ in range(2):
        end_with(job(), Stopped("preempted"))
    with pytest.raises(BadInput, match="last 2 attempts"):
        finish(job())


def test_filling_a_wiped_cache_again_is_no_gain(toy_job):
    job = toy_job(max_idle_restarts=3)
    gain_a_latent(job, 0)
    end_with(job, Failure("no memory"))
    shutil.rmtree(job.cache_dir / "latents")
    end_with(job, Failure("no memory"))
    gain_a_latent(job, 0)
    end_with(job, Failure("no memory"))
    with pytest.raises(BadInput, match="last 3 attempts"):
        finish(job)


def test_an_output_that_cannot_be_written_is_bad_input(bucket, toy_job, tmp_path):
    (tmp_path / "file").touch()
    bucket.proxy.fault = lambda request: 403 if request.command == "PUT" else None
    for location in (bucket.url(), str(tmp_path / "file"), str(tmp_path / "file/output")):
        for leader in (True, False):
            with pytest.raises(BadInput, match=location):
                claim_output(toy_job(output_dir=location), leader, threading.Event()).__enter__()


def test_the_probe_of_a_killed_launcher_is_removed(store, toy_job):
    store.write(".dreamfleet/probe-0123456789abcdef", b"")
    finish(toy_job(output_dir=store.url()))
    assert [key for key in store.list() if "probe" in key] == []


def test_a_newcomer_waits_out_a_lease_that_is_not_renewed(store, toy_job, clock):
    hold_elsewhere(store, renewed_at=0)  # their clock is not to be trusted
    with claim(toy_job(output_dir=store.url())):
        assert 20 < clock.now < 30
        assert read_record(store).holder.pid == os.getpid()
    assert read_record(store).holder is None


def test_a_newcomer_is_refused_while_the_lease_is_renewed(store, toy_job, clock):
    clock.meanwhile = lambda: hold_elsewhere(store)
    hold_elsewhere(store)
    with pytest.raises(BadInput, match="on node-7, which is still running"):
        finish(toy_job(output_dir=store.url()))
    assert read_record(store).holder.token == "theirs"


def test_a_newcomer_waits_for_as_long_as_the_holder_is_saving_to_stop(toy_job, tmp_path, clock):
    store = open_store(tmp_path / "output")
    clock.meanwhile = lambda: clock.now < 200 and hold_elsewhere(store, stopping=True)
    hold_elsewhere(store)
    with claim(toy_job()):
        assert clock.now > 200


def test_a_signal_ends_the_wait_for_a_lease(toy_job, tmp_path, clock):
    stop = threading.Event()
    clock.meanwhile = stop.set
    hold_elsewhere(open_store(tmp_path / "output"))
    with pytest.raises(Stopped), claim(toy_job(), stop):
        pytest.fail("claimed")


def test_the_lease_of_a_dead_process_on_this_machine_is_taken_at_once(toy_job, tmp_path, clock, status):
    store = open_store(tmp_path / "output")
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as gone:
        pass
    hold_elsewhere(store, pid=gone.pid, pid_space=Holder.this_process("", 0).pid_space)
    assert status(store) == ("stopped", 0, [])
    with claim(toy_job()):
        assert clock.now == 0


def test_a_lease_is_renewed_and_its_loss_noticed(store, toy_job, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 0.25)
    stop = threading.Event()
    with pytest.raises(BadInput, match="took over"), claim(toy_job(output_dir=store.url()), stop) as claimed:
        stop.set()
        wait_until(lambda: read_record(store).holder.stopping)
        wait_until(lambda: hold_elsewhere(store) or claimed.lost.wait(0.2))
    assert read_record(store).holder.token == "theirs"


def _save_after_a_takeover(job):
    engine, checkpoints, _ = toy.begin(job)
    hold_elsewhere(checkpoints.output.store)
    toy.save(engine, checkpoints, 2)
    checkpoints.wait()


def test_workers_that_have_lost_the_output_commit_and_prune_nothing(toy_job, tmp_path, status):
    job = toy_job(checkpoints_total_limit=1)
    with pytest.raises(BadInput, match="took over"), claim(job):
        toy.run(job, 1)
        toy.on_ranks(1, _save_after_a_takeover, job)
    assert status(open_store(tmp_path / "output")) == ("running", 1, [1])


def test_status_follows_a_run(store, toy_job, status, capsys):
    job = toy_job(output_dir=store.url(), max_train_steps=1000)
    assert cli.main(["status", store.url()]) == 2
    with pytest.raises(Stopped), claim(job):
        toy.run(job, 30, 200)
        store.write("metrics.jsonl", b'{"step": 206}\n{"step": 207}\n{"step": 2')
        assert status(store) == ("running", 207, [30, 200])
        raise Stopped("by a signal")
    assert status(store) == ("stopped", 200, [30, 200])
    end_with(job, Failure("The loss is not finite."))
    assert status(store) == ("failed", 200, [30, 200])
    assert cli.main(["status", store.url()]) == 0
    assert "The loss is not finite." in capsys.readouterr().out
    finish(job)
    assert status(store) == ("finished", 1000, [200, 1000])
    store.delete(toy.shard_keys(store, 200))
    assert status(store) == ("finished", 1000, [1000])


def test_the_default_scratch_is_private_and_apart_for_each_output(toy_job, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    first, second = (toy_job(name=name, work_dir=None) for name in ("first", "second"))
    assert first.work_dir != second.work_dir
    assert first.cache_dir == second.cache_dir == tmp_path / f"dreamfleet-{os.getuid()}/cache"
    assert first.cache_dir.parent.stat().st_mode & 0o077 == 0
