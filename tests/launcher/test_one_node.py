import os
import pty
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.launcher.stage import Process, Stage, as_flags, is_gone, wait_until


def test_workers_get_their_places_and_the_work_folder_shows_them(stage):
    inherited = {"NCCL_ALGO": "Ring", "FI_PROVIDER": "efa", "HF_TOKEN": "hush", "ACCELERATE_USE_DEEPSPEED": "true"}
    launcher = stage.start(inherited | {"RANK": "3"}, nproc_per_node=2)
    workers = [worker["environ"] for worker in stage.running(2)]
    stage.order("finish", 0, 1)

    assert "finished" in launcher.ends_with(0).last_line
    assert [(each["RANK"], each["LOCAL_RANK"], each["WORLD_SIZE"]) for each in workers] == [
        ("0", "0", "2"),
        ("1", "1", "2"),
    ]
    assert (workers[1]["NCCL_ALGO"], workers[1]["FI_PROVIDER"]) == ("Ring", "efa")
    assert "ACCELERATE_USE_DEEPSPEED" not in workers[1]
    (folder,) = Path(stage.settings["work_dir"]).glob("runs/*")
    assert (folder / "hostfile").read_text() == "localhost slots=2\n"
    rendered = dict(line.split("=") for line in (folder / "rank-1.env").read_text().splitlines())
    assert rendered.items() <= workers[1].items()
    assert {"RANK", "MASTER_PORT"} <= rendered.keys() and "HF_TOKEN" not in rendered


def test_two_jobs_on_one_host_get_different_ports(stage, settings, tmp_path):
    with closing(Stage(tmp_path / "other-stage", settings(name="other"))) as other:
        stage.start(), other.start()
        assert len({each.running(1)[0]["environ"]["MASTER_PORT"] for each in (stage, other)}) == 2


def test_a_crash_is_shown_once_and_ends_the_others(stage):
    launcher = stage.start(nproc_per_node=4)
    workers = stage.running(4)
    launcher.send_signal(signal.SIGSTOP)  # so that it finds the consequence, on a lower rank, before the cause
    stage.order("broken collective", 0)
    stage.order("crash", 1, 2)
    wait_until(lambda: all(is_gone(worker["pid"]) for worker in workers[:3]))
    launcher.send_signal(signal.SIGCONT)

    assert "Rank 1 crashed: ZeroDivisionError: the real cause" in launcher.ends_with(1).last_line
    assert launcher.said.count("Traceback") == 1 and "Connection closed" not in launcher.said
    wait_until(lambda: all(is_gone(worker["pid"]) and is_gone(worker["child"]) for worker in workers))


@pytest.mark.parametrize(("order", "code", "text"), [("bad input", 2, "a bad photo"), ("failure", 1, "not finite")])
def test_an_expected_failure_is_one_message(stage, order, code, text):
    stage.order(order, 0, 1)
    launcher = stage.start(nproc_per_node=2).ends_with(code)
    assert launcher.said.count(text) == 1 and text in launcher.last_line and "Traceback" not in launcher.said


def test_a_killed_worker_points_at_memory(stage):
    launcher = stage.start(nproc_per_node=2)
    os.kill(stage.running(2)[1]["pid"], signal.SIGKILL)
    stage.order("broken collective", 0)
    assert "Rank 1 was killed by SIGKILL" in launcher.ends_with(1).last_line and "memory" in launcher.last_line


def test_no_worker_or_child_of_one_outlives_a_killed_launcher(stage):
    launcher = stage.start(nproc_per_node=2)
    workers = stage.running(2)
    family = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
    assert all(worker["pid"] in family and worker["child"] in family for worker in workers)
    os.kill(workers[1]["pid"], signal.SIGSTOP)
    launcher.kill()
    wait_until(lambda: all(map(is_gone, family)))
    assert launcher.wait() == -signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_repeated_signals_do_not_cut_a_save_short(stage, number):
    (stage.folder / "slow-save").touch()
    launcher = stage.start(nproc_per_node=2)
    workers = stage.running(2)
    launcher.send_signal(number)
    wait_until(lambda: stage.did("stopping") == [0, 1])
    for pid in (launcher.pid, workers[0]["pid"]) * 3:
        os.kill(pid, number)
    (stage.folder / "slow-save").unlink()
    wait_until(lambda: launcher.send_signal(number) or launcher.poll() is not None)

    assert "Stopped at step 7" in launcher.ends_with(75).last_line
    assert stage.did("saved") == [0, 1]


def test_a_worker_that_is_signalled_as_it_starts_still_stops_in_order(stage):
    launcher = stage.start()

    def worker():
        children = psutil.Process(launcher.pid).children()
        try:
            return next((child for child in children if "puppet.py" in "".join(child.cmdline()[2:3])), None)
        except psutil.Error:
            return None

    wait_until(worker, pause=0).terminate()
    launcher.ends_with(75)
    assert stage.did("saved") == [0]


def test_a_second_ctrl_c_on_a_terminal_quits_at_once(stage):
    (stage.folder / "slow-save").touch()
    keyboard, terminal = pty.openpty()
    launcher = stage.start(options={"stdin": terminal})
    (worker,) = stage.running(1)
    launcher.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in launcher.said)
    launcher.send_signal(signal.SIGINT)

    assert "without saving" in launcher.ends_with(75).last_line
    assert is_gone(worker["pid"]) and not stage.did("saved")
    os.close(keyboard)
    os.close(terminal)


def test_a_signal_ends_a_download_that_cannot_be_interrupted(settings, tmp_path):
    program = """
import sys, time, concurrent.futures
from trainer import cli
from trainer.commands import launch

def download(*_):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(time.sleep, 3600)
        print("downloading", flush=True)

launch.prepare = download
sys.exit(cli.main(sys.argv[1:]))
"""
    launcher = Process([sys.executable, "-c", program, *as_flags(settings())], tmp_path / "log")
    try:
        wait_until(lambda: "downloading" in launcher.said)
        launcher.terminate()
        assert "SIGTERM before training began" in launcher.ends_with(75).last_line
    finally:
        launcher.kill()


def test_restarts_that_gain_no_step_end_in_2(stage):
    stage.order("crash", 0)
    attempts = [(launcher := stage.start(max_idle_restarts=1)).wait() for _ in range(2)]
    assert attempts == [1, 2] and "the real cause" in launcher.last_line


def test_the_handlers_stand_before_anything_slow_is_imported():
    program = "import sys, trainer.cli, trainer.commands.train, trainer.worker; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pydantic", "torch", "PIL"} & set(modules)
