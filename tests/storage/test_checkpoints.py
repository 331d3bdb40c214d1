"""Choosing, pruning and surviving faults, on real ranks with a toy's state."""

import logging
import resource
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
import torch

from tests.harness import on_ranks
from trainer.base.errors import BadInput, Exit, Failure
from trainer.base.storage import open_store, scratch
from trainer.train.checkpoints import checkpoints as checkpoints_module

from . import toy
from .launchers import wait_until


def _warnings_of(job, steps, slots=toy.ADAM):
    heard, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("trainer").addHandler(handler)
    return toy.advance(job, steps, slots=slots), "\n".join(heard)


def attempt(job, *steps, slots=toy.ADAM):
    """The step that was restored, and the leader's warnings."""
    return on_ranks(job.world_size, _warnings_of, job, steps, slots)[0]


def test_the_newest_is_found_among_over_a_thousand_keys(bucket, toy_job):
    job = toy_job(output_dir=bucket.url())
    toy.run(job, 200, 1000)
    bucket.fill(f"output/checkpoint-10/notes-{number}.txt" for number in range(1001))  # as text, these come first
    assert toy.run(job) == 1000


def test_pruning_keeps_the_newest_and_touches_only_our_files(store, toy_job):
    theirs = ["checkpoint-1/notes.txt", "checkpoint-7/optimizer.bin", "checkpoint-best/manifest.json"]
    for key in theirs:
        store.write(key, b"theirs")

    toy.run(toy_job(2, output_dir=store.url()), 1, 2, 9, 10)

    left = store.list("checkpoint-").keys()
    assert set(theirs) <= left
    assert sorted(key.split("/")[0] for key in left - set(theirs)) == 3 * ["checkpoint-10"] + 3 * ["checkpoint-9"]


def test_a_checkpoint_linked_in_from_another_run_is_resumed_but_not_pruned(toy_job, tmp_path):
    toy.run(toy_job(name="other"), 1)
    (tmp_path / "output").mkdir()
    (tmp_path / "output/checkpoint-1").symlink_to(tmp_path / "other/checkpoint-1")
    assert toy.run(toy_job(checkpoints_total_limit=1), 2) == 1
    assert len(open_store(tmp_path / "other").list()) == 2


def _keep_the_best(job):
    engine, checkpoints, _ = toy.begin(job)
    for step in range(1, 6):
        if step in (1, 3):
            checkpoints.keep(step)
        toy.save(engine, checkpoints, step)
    checkpoints.wait()


@pytest.mark.parametrize(("limit", "left"), [(1, [3, 5]), (0, [1, 2, 3, 4, 5])])
def test_the_limit_spares_the_recommended_checkpoint(toy_job, tmp_path, limit, left):
    on_ranks(1, _keep_the_best, toy_job(checkpoints_total_limit=limit))
    assert toy.steps_in(open_store(tmp_path / "output")) == left


def _find_a_better_step_during_an_upload(job, found):
    engine, checkpoints, _ = toy.begin(job)
    checkpoints.keep(1)
    toy.save(engine, checkpoints, 1)
    (checkpoints.output.folder / "samples").mkdir()
    (checkpoints.output.folder / "samples/previews.jsonl").write_text("why 1 is spared")
    toy.save(engine, checkpoints, 2)
    checkpoints.keep(3)
    found.touch()
    checkpoints.wait()


def test_the_best_checkpoint_and_its_scores_stay_until_a_better_one_is_stored(bucket, toy_job, tmp_path):
    store, found = open_store(bucket.url()), tmp_path / "found"
    bucket.proxy.fault = lambda request: wait_until(found.exists) if request.puts("checkpoint-2/") else None
    on_ranks(1, _find_a_better_step_during_an_upload, toy_job(output_dir=store.url(), checkpoints_total_limit=1), found)
    assert toy.steps_in(store) == [1, 2]
    assert store.read("samples/previews.jsonl") == b"why 1 is spared"


def test_a_run_with_no_step_left_still_prunes(toy_job, tmp_path):
    toy.run(toy_job(), 1, 2)
    toy.run(toy_job(max_train_steps=2, checkpoints_total_limit=1))
    assert toy.steps_in(open_store(tmp_path / "output")) == [2]


DAMAGE = {
    "flipped": lambda store, key: toy.flip_byte(store, key, 50_000),
    "cut": lambda store, key: store.write(key, store.read(key)[:-1]),
    "missing": lambda store, key: store.delete([key]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(store, toy_job, damage):
    job = toy_job(2, output_dir=store.url())
    toy.run(job, 2, 4)
    key = toy.shard_keys(store, 4)[1]  # which the leader does not read
    DAMAGE[damage](store, key)

    restored, warnings = attempt(job, 3)

    assert restored == 2
    assert store.url(key) in warnings
    assert toy.steps_in(store) == [2, 3]


def test_a_damaged_checkpoint_is_replaced_by_a_new_one_of_its_step(toy_job, tmp_path):
    store = open_store(tmp_path / "output")
    toy.run(toy_job(2), 2, 4)
    DAMAGE["flipped"](store, toy.shard_keys(store, 4)[0])
    assert (toy.run(toy_job(1), 4), toy.run(toy_job(1))) == (2, 4)
    assert len(toy.shard_keys(store, 4)) == 1


def test_a_damaged_checkpoint_does_not_outlast_a_sound_one(toy_job, tmp_path):
    store = open_store(tmp_path / "output")
    toy.run(toy_job(), 2, 4)
    DAMAGE["flipped"](store, toy.shard_keys(store, 4)[0])
    assert toy.run(toy_job(), 6) == 2
    assert toy.steps_in(store) == [2, 6]


def test_if_all_are_damaged_nothing_restarts_and_nothing_is_removed(toy_job, tmp_path):
    store = open_store(tmp_path / "output")
    toy.run(toy_job(), 2, 4)
    store.write("checkpoint-4/manifest.json", b"")
    DAMAGE["flipped"](store, toy.shard_keys(store, 2)[0])
    before = store.list()
    with pytest.raises(BadInput, match=r"checkpoint-4/manifest.*checkpoint-2/shard"):
        toy.run(toy_job(), 1)
    assert store.list() == before


def test_a_named_checkpoint_is_gone_back_to_once_for_each_recipe(toy_job, tmp_path):
    toy.run(toy_job(), 2, 8)
    back = {"resume_from_checkpoint": "checkpoint-2"}

    restored, warnings = attempt(toy_job(**back), 3, 4, 5)
    assert restored == 2
    assert "checkpoint-8 will be removed" in warnings
    assert toy.steps_in(open_store(tmp_path / "output")) == [2, 4, 5]
    assert toy.run(toy_job(**back)) == 5
    assert toy.run(toy_job(**back, sample_batch_size=4)) == 5  # which the planner may change
    assert toy.run(toy_job(**back, learning_rate=0.5)) == 2


def test_going_back_without_a_new_checkpoint_removes_nothing(toy_job, tmp_path):
    toy.run(toy_job(), 2, 8)
    assert toy.run(toy_job(resume_from_checkpoint="checkpoint-2", max_train_steps=2)) == 2
    assert toy.steps_in(open_store(tmp_path / "output")) == [2, 8]


def test_a_new_output_can_start_from_another_runs_checkpoint(store, toy_job):
    toy.run(toy_job(output_dir=store.url()), 2, 8)
    before = store.list()
    assert toy.run(toy_job(name="branch", resume_from_checkpoint=store.url("checkpoint-2")), 3) == 2
    assert store.list() == before
    with pytest.raises(BadInput, match="Choose from: latest, checkpoint-2, checkpoint-8"):
        toy.run(toy_job(output_dir=store.url(), resume_from_checkpoint="checkpoint-3"))


def test_changes_that_are_taken_get_a_notice(toy_job, photos, tmp_path):
    toy.run(toy_job(2), 1)
    assert attempt(toy_job(1, global_batch_size=2)) == (1, "")
    fewer = shutil.copytree(photos, tmp_path / "fewer")
    next(fewer.iterdir()).unlink()

    restored, warnings = attempt(toy_job(1, learning_rate=0.5, instance_data_dir=str(fewer)))

    assert restored == 1
    for words in ("--learning_rate was 0.001 and is now 0.5", "photos", "--global_batch_size 2"):
        assert words in warnings


def test_another_optimizers_state_is_refused(toy_job):
    toy.run(toy_job(), 1)
    with pytest.raises(BadInput, match=r"another optimizer.*exp_avg, exp_avg_sq.*codes, count, rows"):
        toy.run(toy_job(), slots=toy.ODDITIES)


def _start_an_average(job):
    engine, checkpoints, _ = toy.begin(job, slots=toy.ADAM | {"ema": torch.float32})
    values = {(shard.slot, shard.name): shard.values for shard in engine.shards()}
    for name in toy.PARAMETERS:
        assert torch.equal(values["ema", name], toy.expected(name, "weight", torch.float32, 1))
    toy.save(engine, checkpoints, 2)
    checkpoints.wait()


def test_an_average_starts_from_the_weights_and_can_be_dropped(toy_job):
    toy.run(toy_job(), 1)
    on_ranks(1, _start_an_average, toy_job())
    assert attempt(toy_job()) == (2, "The checkpoint's moving average is dropped; the trained weights go on.")


def _due_steps(job):
    clock = checkpoints_module.time = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    engine, checkpoints, _ = toy.begin(job)
    due = []
    for step in range(1, 13):
        clock.now += 240
        if checkpoints.due(step):
            toy.save(engine, checkpoints, step)
            due.append(step)
    return due


@pytest.mark.parametrize(("changes", "due"), [({}, [4, 6, 10, 12]), ({"checkpointing_minutes": 0}, [6, 12])])
def test_checkpoints_fall_due_by_steps_and_by_minutes(toy_job, changes, due):
    assert on_ranks(1, _due_steps, toy_job(checkpointing_steps=6, **changes)) == [due]


def _fill_the_last_ranks_disk(job):
    engine, checkpoints, _ = toy.begin(job)
    if checkpoints.world.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    toy.save(engine, checkpoints, 3)
    wait_until(lambda: checkpoints.due(4))
    with pytest.raises(Failure, match=r"No room for .*checkpoint-3") as raised:
        toy.save(engine, checkpoints, 4)
    return raised.value.exit_code


def test_a_full_disk_fails_every_rank_and_leaves_the_earlier_checkpoints(store, toy_job):
    job = toy_job(2, output_dir=store.url(), checkpoints_total_limit=1)
    toy.run(job, 2)
    assert on_ranks(2, _fill_the_last_ranks_disk, job) == [Exit.FAILED] * 2
    assert toy.steps_in(store) == [2]
    assert toy.run(job) == 2


def _begin_with_little_room(job):
    scratch.shutil.disk_usage = lambda path: SimpleNamespace(total=10**9, free=200_000)
    toy.begin(job)


def test_a_disk_too_small_for_a_checkpoint_is_refused_before_training(store, toy_job):
    flag = "--work_dir" if store.url().startswith("s3") else "--output_dir"
    with pytest.raises(BadInput, match=rf"200.0 kB free.* needs 282.0 kB .*{flag}"):
        on_ranks(2, _begin_with_little_room, toy_job(2, output_dir=store.url()))


def _train_through_an_outage(job, over):
    checkpoints_module.UPLOAD_GRACE = 0
    engine, checkpoints, _ = toy.begin(job)
    toy.save(engine, checkpoints, 2)
    time.sleep(3 * job.settings.upload_timeout)  # which counts only once someone waits
    assert not any(checkpoints.due(step) for step in range(3, 50))
    checkpoints.world.barrier()
    over.touch()
    wait_until(lambda: checkpoints.due(51))
    toy.save(engine, checkpoints, 51)
    checkpoints.wait()


def test_training_goes_on_through_an_outage_with_one_checkpoint_staged(bucket, toy_job, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    job, over = toy_job(2, output_dir=bucket.url(), checkpointing_steps=2, upload_timeout=0.2), tmp_path / "over"
    bucket.proxy.fault = lambda request: 503 if request.puts("shard-00001") and not over.exists() else None

    on_ranks(2, _train_through_an_outage, job, over)

    assert toy.steps_in(open_store(bucket.url())) == [2, 51]
    assert not list(job.work_dir.rglob("checkpoint-*"))


def test_a_last_upload_that_cannot_finish_is_completed_by_the_next_attempt(bucket, toy_job, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    store = open_store(bucket.url())
    job = toy_job(2, output_dir=bucket.url(), upload_timeout=0.1, checkpoints_total_limit=1)
    bucket.proxy.fault = lambda request: "drop" if request.puts("shard-00001") and "-1/" not in request.path else None

    with pytest.raises(Failure, match="The earlier ones are intact") as raised:
        toy.run(job, 1, 2, 3)
    assert raised.value.exit_code == Exit.FAILED
    assert [key for key in store.list() if "manifest" in key] == ["checkpoint-1/manifest.json"]
    assert toy.steps_in(open_store(job.work_dir / "output")) == [3]

    bucket.proxy.fault = lambda request: None
    assert toy.run(toy_job(1, output_dir=bucket.url())) == 3
    assert toy.steps_in(store) == [1, 3]
