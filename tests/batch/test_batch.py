"""Batches on real workers."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness import train
from tests.launcher.stage import wait_until
from trainer import cli
from trainer.base.errors import Failure
from trainer.base.storage import open_store
from trainer.cluster.signals import StopFlag
from trainer.commands.batch.launcher import launch
from trainer.state.record import RECORD, Holder, Record, read_record

LORA = "pytorch_lora_weights.safetensors"


def batch(*argv, stop=None):
    """The exit code and the last words."""
    try:
        launch(list(map(str, argv)), stop or StopFlag())
    except Failure as failure:
        return failure.exit_code, str(failure)
    return 0, ""


def statuses(file, capsys):
    capsys.readouterr()
    assert cli.main(["status", file, "--json"]) == 0
    return {Path(run["output_dir"]).name: run for run in json.loads(capsys.readouterr().out)["runs"]}


def faults():
    """In a worker. A run's seed chooses what befalls it in its second step."""
    from trainer.engine.base import Engine
    from trainer.train import run

    take_step, do_run, current = Engine.step, run.run, []

    def noting(job, runtime):
        current[:] = [job]
        do_run(job, runtime)

    def step(engine, number, *arguments):
        seed, mark = current[0].settings.seed, current[0].work_dir / "struck"
        if number == 2 and (seed == 666 or (seed >= 100 and not mark.exists())):
            mark.touch()
            if seed == 101:
                raise Failure("It diverged.")
            if seed == 102:
                wait_until(run_is_stopped)
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        return take_step(engine, number, *arguments)

    def run_is_stopped():
        return StopFlag.is_set(signal.getsignal(signal.SIGTERM).__self__)

    Engine.step, run.run = step, noting


@pytest.mark.families
def test_three_nodes_finish_each_good_run_as_train_would_while_workers_are_killed(
    runs_file, settings, workers, tmp_path, capsys
):
    workers.before = faults
    recipes = [
        {"seed": 100, "checkpointing_steps": 1},
        {"rank": 4, "lora_dropout": 0.1, "instance_prompt": "a cat"},
        {"seed": 103, "learning_rate": 0.01},
        {"seed": 1, "max_train_steps": 2, "use_ema": True},
    ]
    file = runs_file(*recipes, {"instance_data_dir": "/no/photos"}, {"seed": 666, "max_idle_restarts": 2})
    with ThreadPoolExecutor(3) as nodes:
        endings = list(nodes.map(batch, [file] * 3))

    assert all(code == 2 and "Of 6 runs: 4 finished, 2 failed." in words for code, words in endings), endings
    found = statuses(file, capsys)
    assert [found[f"out-{number}"]["state"] for number in range(6)] == [*["finished"] * 4, "refused", "failed"]
    assert "/no/photos" in found["out-4"]["cause"] and "SIGKILL" in found["out-5"]["cause"]
    assert [read_record(open_store(tmp_path / f"out-{number}")).attempt for number in range(4)] == [2, 1, 2, 1]
    for number, recipe in enumerate(recipes):
        alone = train(**settings(name=f"alone-{number}", **{"rank": 2} | recipe))
        assert tensors(tmp_path / f"out-{number}") == tensors(alone)

    started = len(workers.started)
    assert batch(file)[0] == 2 and len(workers.started) == started


def tensors(output):
    from safetensors.torch import load_file

    return {name: tensor.numpy().tobytes() for name, tensor in load_file(output / LORA).items()}


def test_a_stop_and_a_failure_cost_only_their_own_runs(runs_file, workers, tmp_path, capsys):
    workers.before, stop = faults, StopFlag()
    file = runs_file({"seed": 101}, {}, {"seed": 102}, {})
    with ThreadPoolExecutor(1) as node:
        ending = node.submit(batch, file, stop=stop)
        wait_until(lambda: ending.done() or len(list(tmp_path.glob("work-output/runs/*/struck"))) == 2)
        stop.set("SIGUSR1")
    assert ending.result()[0] == 75 and "1 finished, 1 failed, 2 left" in ending.result()[1]
    found = [(run["state"], run["step"]) for run in statuses(file, capsys).values()]
    assert found == [("failed", 0), ("finished", 3), ("stopped", 2), ("waiting", 0)]

    code, words = batch(file)
    assert code == 2 and "3 finished, 1 failed" in words and "It diverged." in words
    assert batch(file, "--retry_failed", "--outcome_file", tmp_path / "outcome")[0] == 0
    assert (tmp_path / "outcome").read_text().startswith("0 ")
    assert [read_record(open_store(tmp_path / f"out-{number}")).attempt for number in range(4)] == [2, 1, 2, 1]
    assert len(workers.started) == 4  # one after the failure, and one for each command


def test_a_run_is_left_to_a_living_node_and_taken_from_a_dead_one(runs_file, workers, tmp_path):
    def hold(**changes):
        holder = Holder.this_process("theirs", 0.2).model_copy(update={"pid_space": "far"} | changes)
        open_store(tmp_path / "out-0").write(RECORD, Record(run="run", state="running", holder=holder).encode())

    hold(seconds=600)
    with ThreadPoolExecutor(1) as node:
        ending = node.submit(batch, runs_file({}, {}))
        wait_until(lambda: ending.done() or (tmp_path / "out-1" / LORA).exists())
        assert not ending.done() and not (tmp_path / "out-0/metrics.jsonl").exists()
        hold(renewed_at=0)
    assert ending.result()[0] == 0 and (tmp_path / "out-0" / LORA).exists()


@pytest.mark.parametrize("where", ["folder", "zip in a bucket"])
def test_a_finished_run_may_lose_its_photos_but_not_get_others(runs_file, workers, photos, bucket, tmp_path, where):
    own, inbox = shutil.copytree(photos, tmp_path / "own"), open_store(bucket.url("in"))

    def again():
        if own.exists():
            inbox.upload("own.zip", Path(shutil.make_archive(own, "zip", own)))
        return batch(runs_file(instance_data_dir=str(own) if where == "folder" else inbox.url("own.zip"), **short))

    short = {"max_train_steps": 1}
    assert again()[0] == 0
    min(own.glob("*.png")).unlink()
    code, said = again()
    assert code == 2 and "photos" in said
    shutil.rmtree(own)
    inbox.delete(["own.zip"])
    assert again()[0] == 0


def test_shared_class_images_are_drawn_once(runs_file, workers, tmp_path):
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "num_class_images": 2, "max_train_steps": 1}
    assert batch(runs_file({"seed": 1}, {"seed": 2}, class_data_dir=str(tmp_path / "class"), **prior))[0] == 0
    assert len(list((tmp_path / "class").glob("*.png"))) == 2


@pytest.mark.families
def test_files_that_arrive_in_a_bucket_are_trained(runs_file, workers, bucket):
    inbox, stop = open_store(bucket.url("inbox")), StopFlag()
    inbox.write("broken.yaml", b"rank: [")
    with ThreadPoolExecutor(1) as node:
        file = Path(runs_file(output_dir=bucket.url("out"), max_train_steps=1))
        ending = node.submit(batch, inbox.url(), "--wait=600", "--work_dir", file.parent / "work", stop=stop)
        threading.Timer(0.3, inbox.write, ["dog.yaml", file.read_bytes()]).start()
        wait_until(lambda: ending.done() or getattr(read_record(open_store(bucket.url("out"))), "step", 0))
        stop.set()
    assert ending.result()[0] == 2 and "1 finished, 1 failed" in ending.result()[1]
    assert "broken.yaml" in ending.result()[1]


def die():
    os._exit(9)


def test_a_node_whose_workers_cannot_start_fails_no_run(runs_file, workers, tmp_path):
    workers.before = die
    code, words = batch(runs_file({}, {}))
    assert code == 1 and "failed to start 3 times" in words and not list(tmp_path.glob("out-*"))


@pytest.mark.parametrize("argv", [["--wait=5"], ["--output_dir=x"], ["--nproc_per_node=0"]], ids=str)
def test_flags_that_cannot_apply_are_refused(runs_file, argv):
    code, words = batch(runs_file({}), *argv)
    assert code == 2 and argv[0].partition("=")[0] in words


def test_photos_are_forgotten_however_a_run_ends(runs_file, workers, photos, tmp_path):
    workers.before = faults
    archive = shutil.make_archive(str(tmp_path / "photos"), "zip", photos)
    file = runs_file({}, {"seed": 101}, {"global_batch_size": 3, "train_batch_size": 2}, instance_data_dir=archive)
    code, words = batch(file, "--forget_photos")
    assert code == 2 and "1 finished, 2 failed" in words
    assert cli.main(["plan", file, "--forget_photos"]) == 2
    assert not list((tmp_path / "work-output").rglob("*.png"))
    assert cli.main(["plan", file]) == 2 and list((tmp_path / "work-output").rglob("*.png"))
