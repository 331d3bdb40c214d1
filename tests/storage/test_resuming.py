"""Stopping and resuming, with the real trainer."""

import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import master_weights, metrics, train
from trainer.base.storage import local_copy, open_store
from trainer.models import Model
from trainer.state.status import read_status

from . import toy
from .launchers import start_nodes, wait_until

SLOTS = ("weight", "exp_avg", "exp_avg_sq")
FIXTURE = Path(__file__).parent / "format-1"


def distance(ours, theirs):
    assert ours.keys() == theirs.keys()
    return torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).norm()


@pytest.mark.parametrize(("precision", "ranks", "stage"), [("no", 1, 0), ("no", 2, 3), ("bf16", 2, 3), ("bf16", 2, 2)])
def test_ten_steps_equal_five_and_five_bit_for_bit(settings, precision, ranks, stage):
    shared = {"mixed_precision": precision, "zero_stage": stage, "max_train_steps": 10, "lr_scheduler": "cosine"}
    whole = train(ranks, **settings(name="whole", **shared))
    halves = train(ranks, stop_at=5, **settings(name="halves", **shared))
    assert toy.steps_in(open_store(halves)) == [5]
    train(ranks, **settings(name="halves", **shared))

    assert [distance(master_weights(whole, slot), master_weights(halves, slot)) for slot in SLOTS] == [0, 0, 0]
    assert [row["loss"] for row in metrics(halves)] == [row["loss"] for row in metrics(whole)]


def test_two_ranks_go_on_as_one_or_three_with_each_groups_rate_and_state(settings, tmp_path):
    def job(name, **changes):
        rates = {"train_text_encoder": True, "text_encoder_lr": 1e-4, "adam_epsilon": 1e-6}
        return settings(name=name, global_batch_size=6, max_train_steps=4, **rates, **changes)

    whole = train(**job("whole"))
    saved = train(2, stop_at=2, **job("saved", zero_stage=3))
    for ranks, layout in ((1, {"zero_stage": 0}), (3, {"zero_stage": 2, "offload_optimizer_device": "cpu"})):
        shutil.copytree(saved, tmp_path / f"on-{ranks}")
        resumed = train(ranks, **job(f"on-{ranks}", **layout))
        for slot in SLOTS:
            for group in ("transformer.", "text_encoder."):
                ours, theirs, start = (
                    {name: value for name, value in master_weights(output, slot).items() if name.startswith(group)}
                    for output in (resumed, whole, saved)
                )
                assert distance(ours, theirs) < 1e-3 * distance(start, theirs), (ranks, slot, group)


@pytest.mark.families
def test_a_run_lives_in_the_bucket_when_every_disk_is_wiped(bucket, settings, miniature, photos, tmp_path):
    for name, folder in (("model", miniature("flux")), ("photos", photos)):
        for key in open_store(folder).list():
            open_store(bucket.url(name)).upload(key, folder / key)
    recipe = {"rank": 2, "max_train_steps": 4, "with_prior_preservation": True, "num_class_images": 2}
    recipe |= {"class_prompt": "a toy", "validation_prompt": ["sks"], "num_validation_images": 1}
    recipe |= {"dino_model": "none", "clip_model": "none"}
    places = {"pretrained_model_name_or_path": "model", "instance_data_dir": "photos"}
    places |= {"class_data_dir": "class", "output_dir": "output"}
    remote = settings(**recipe, **{flag: bucket.url(path) for flag, path in places.items()})

    train(2, stop_at=2, **remote)
    shutil.rmtree(remote["work_dir"])
    train(2, **remote)

    whole = train(2, **settings(name="whole", class_data_dir=str(tmp_path / "class"), **recipe))
    stored = local_copy(bucket.url(), tmp_path / "copy")
    assert distance(*(load_file(output / "pytorch_lora_weights.safetensors") for output in (stored, whole))) == 0
    assert [row["step"] for row in metrics(stored)] == [1, 2, 3, 4]
    assert len(open_store(bucket.url("class")).list()) == 2
    assert open_store(stored).list("samples/").keys() == open_store(whole).list("samples/").keys()


def test_a_run_takes_8_bit_adam_over_from_the_checkpoint_that_it_names(settings):
    source = train(**settings(name="source", rank=2, use_8bit_adam=True, max_train_steps=1))
    branch = train(**settings(rank=2, max_train_steps=2, resume_from_checkpoint=str(source / "checkpoint-1")))
    assert [row["step"] for row in metrics(branch)] == [2]


def test_steps_replayed_after_a_rollback_appear_once_in_the_metrics(settings):
    job = settings(rank=2, checkpointing_steps=2, max_train_steps=6)
    output = train(stop_at=4, **job)
    first = metrics(output)
    toy.flip_byte(open_store(output), toy.shard_keys(open_store(output), 4)[0], -1)

    train(**job)

    assert [row["step"] for row in metrics(output)] == [1, 2, 3, 4, 5, 6]
    assert [row["loss"] for row in metrics(output)[:4]] == [row["loss"] for row in first]
    assert metrics(output)[3]["seconds"] != first[3]["seconds"]


@pytest.mark.parametrize(("fault", "code"), [(403, 2), ("drop", 1)])
def test_a_failing_bucket_at_the_start_is_an_error_and_no_restart(bucket, settings, tmp_path, monkeypatch, fault, code):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.proxy.fault = lambda request: fault if request.command == "GET" else None
    with ExitStack() as stack:
        (launcher,) = start_nodes(stack, settings(output_dir=bucket.url()), tmp_path, nodes=1)
        assert launcher.wait() == code
    assert bucket.url() in launcher.log.read_text()
    assert "Traceback" not in launcher.log.read_text()
    assert bucket.keys() == []


def stop_during_a_slow_save(bucket, settings, folder, victim, number, slowly):
    """Two nodes get a signal, twice and on one of them only, and `slowly()` passes before their shards get through."""
    arrived, through = [], []

    def hold(request):
        if request.puts("shard-"):
            arrived.append(request.path)
            wait_until(lambda: through)

    bucket.proxy.fault = hold
    job = settings(output_dir=bucket.url(), max_train_steps=2000, checkpointing_steps=2000, zero_stage=3)
    with ExitStack() as stack:
        nodes = start_nodes(stack, job, folder, nodes=2)
        stack.callback(through.append, True)
        wait_until(lambda: any(log.stat().st_size for log in folder.rglob("metrics.jsonl")), nodes)
        send = nodes[1].signal if victim == "launcher" else nodes[1].workers()[0].send_signal
        send(number)
        wait_until(lambda: len(arrived) >= 2, nodes)
        send(number)
        slowly()
        through.append(True)
        assert [node.wait() for node in nodes] == [75, 75]

    status = read_status(open_store(bucket.url()))
    assert (status.state, status.checkpoints) == ("stopped", [status.step])
    assert status.step == metrics(local_copy(bucket.url(), folder / "copy"))[-1]["step"]
    assert f"Saved checkpoint-{status.step}" in nodes[0].log.read_text()


@pytest.mark.parametrize(("victim", "number"), [("launcher", signal.SIGTERM), ("worker", signal.SIGUSR1)])
def test_a_repeated_signal_to_one_node_gives_one_checkpoint(bucket, settings, tmp_path, victim, number):
    stop_during_a_slow_save(bucket, settings, tmp_path, victim, number, slowly=lambda: None)


@pytest.mark.families
def test_a_kill_in_mid_upload_costs_only_that_checkpoint(bucket, settings, tmp_path):
    store, job = open_store(bucket.url()), settings(output_dir=bucket.url(), zero_stage=3, max_train_steps=4)
    bucket.proxy.fault = lambda request: 503 if request.puts("checkpoint-3/shard-00001") else None
    with ExitStack() as stack:
        nodes = start_nodes(stack, job | {"checkpointing_steps": 1}, tmp_path, nodes=1, ranks_each=2)
        wait_until(lambda: toy.shard_keys(store, 3), nodes)
    shutil.rmtree(tmp_path / "disk-0")
    assert read_status(store)[:3] == ("stopped", 2, [1, 2])

    with ExitStack() as stack:
        (launcher,) = start_nodes(stack, job, tmp_path, nodes=1)
        assert launcher.wait() == 0

    assert "checkpoint-3 is partial" in launcher.log.read_text()
    assert "checkpoint-2, at step 2" in launcher.log.read_text()
    assert toy.steps_in(store) == [2, 4]


def _take_any_base_model():
    Model.fingerprint = lambda model, component=None: "miniature"


def test_a_checkpoint_of_format_1_resumes(settings, tmp_path, monkeypatch):
    """The fixture was saved on two ranks at ZeRO stage 3. It is never to be saved again: users have such files."""
    monkeypatch.setattr(Model, "fingerprint", lambda model, component=None: "miniature")  # its weights may change
    output = shutil.copytree(FIXTURE, tmp_path / "output")
    stored = {key: value for file in output.rglob("*.safetensors") for key, value in load_file(file).items()}
    recipe = {"rank": 2, "lora_layers": "to_q,to_v", "mixed_precision": "fp16", "use_ema": True, "global_batch_size": 2}

    train(before=_take_any_base_model, **settings(max_train_steps=4, learning_rate=0, adam_beta2=0.999999, **recipe))

    assert [(row["step"], row["samples"]) for row in metrics(output)] == [(4, 8)]
    for slot, tolerance in (("weight", 0), ("exp_avg_sq", 0.05)):
        ours = {name: value.flatten() for name, value in master_weights(output, slot).items()}
        pieces = sorted(stored, key=lambda key: "[0:" not in key)
        theirs = {
            name: torch.cat([stored[key] for key in pieces if key.startswith(f"{name}/{slot}[")]) for name in ours
        }
        size = torch.cat(list(theirs.values())).norm()
        assert size > 0
        assert distance(ours, theirs) <= tolerance * size
