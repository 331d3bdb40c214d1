import os
import shutil
import signal
import socket
import time

import psutil
import pytest

from tests.launcher.stage import is_gone, wait_until
from trainer.base.storage import open_store
from trainer.state.record import read_record


def recorded(stage):
    return read_record(open_store(stage.settings["output_dir"]))


def test_late_nodes_are_waited_for_and_none_exits_before_all_have_finished(stage):
    last = stage.node(2, of=3, nproc_per_node=2)
    first = stage.node(0, of=3, nproc_per_node=2)
    wait_until(lambda: "Waiting for 1 of 3 nodes: node-1" in first.said)
    for noise in (b"GET / HTTP/1.1\r\n\r\n", b'{"kind": "hello"}\n', b"[]\n"):
        with socket.create_connection(("127.0.0.1", stage.port)) as health_probe:
            health_probe.sendall(noise)
    late = stage.node(1, of=3, nproc_per_node=2)
    workers = stage.running(6)
    places = [tuple(worker["environ"][name] for name in ("GROUP_RANK", "LOCAL_RANK")) for worker in workers]
    assert places == [(node, local) for node in "012" for local in "01"]
    assert len({worker["environ"]["MASTER_PORT"] for worker in workers}) == 1

    stage.order("finish", 1, 2, 3, 4, 5)
    wait_until(lambda: all(is_gone(worker["pid"]) for worker in workers[1:]))
    assert late.poll() is None and last.poll() is None
    stage.order("finish", 0)
    last.ends_with(0)
    assert recorded(stage).state == "finished"
    first.ends_with(0), late.ends_with(0)


def test_a_node_that_never_comes_is_named(stage, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1\nabsentee\n")
    leader = stage.node(0, hostfile=tmp_path / "hosts", join_timeout=0.5)
    assert "1 of 2 nodes: absentee" in leader.ends_with(1).last_line

    follower = stage.node(1, join_timeout=0.5)
    assert f"node 0 at 127.0.0.1, port {stage.port}: connection refused" in follower.ends_with(1).last_line


def test_a_signal_while_waiting_exits_75(stage):
    leader = stage.node(0)
    wait_until(lambda: "Waiting for" in leader.said)
    leader.terminate()
    assert "SIGTERM" in leader.ends_with(75).last_line


def test_differences_between_nodes_are_named(stage, photos, tmp_path):
    fewer = shutil.copytree(photos, tmp_path / "fewer")
    next(fewer.iterdir()).unlink()
    for launcher in (stage.node(0), stage.node(1, learning_rate=0.5, instance_data_dir=fewer)):
        assert "--learning_rate: 0.001 on node 0, but 0.5" in launcher.ends_with(2).said
        assert "4 photos" in launcher.said and "--instance_data_dir" not in launcher.said
    assert not stage.did("running")


def test_nodes_with_different_numbers_of_gpus_are_refused(stage):
    for launcher in (stage.node(0, nproc_per_node=2), stage.node(1, nproc_per_node=3)):
        assert "2 nodes of 3 workers" in launcher.ends_with(2).last_line


def test_an_output_that_is_not_shared_is_refused(stage, tmp_path):
    for launcher in (stage.node(0), stage.node(1, output_dir=tmp_path / "elsewhere")):
        assert "is not the same place" in launcher.ends_with(2).last_line


def test_bad_input_on_one_node_ends_all_with_2(stage, tmp_path):
    for launcher in (stage.node(0), stage.node(1, instance_data_dir=tmp_path / "unmounted")):
        assert "unmounted" in launcher.ends_with(2).last_line


def test_settings_that_do_not_even_load_on_one_node_end_all_with_2(stage, tmp_path):
    leader = stage.node(0)
    wait_until(lambda: "Waiting for" in leader.said)
    for launcher in (stage.node(1, config=tmp_path / "uncopied.yaml"), leader):
        assert "uncopied.yaml" in launcher.ends_with(2).last_line


def test_a_crash_exits_1_on_its_node_and_75_on_the_others(stage):
    leader, culprit = stage.nodes(2)
    stage.running(2)
    culprit.send_signal(signal.SIGSTOP)  # so that the consequence is reported first
    stage.order("broken collective", 0)
    stage.order("crash", 1)
    wait_until(lambda: all(is_gone(worker["pid"]) for worker in stage.running(2)))
    culprit.send_signal(signal.SIGCONT)

    assert "Traceback" in culprit.ends_with(1).said and "Traceback" not in leader.ends_with(75).said
    assert "Rank 1 crashed: ZeroDivisionError" in leader.last_line
    assert (stage.folder / "outcome0").read_text().startswith(f"1 On {socket.gethostname()}: Rank 1 crashed")
    assert recorded(stage).state == "failed" and "the real cause" in recorded(stage).cause


def test_a_signal_to_one_node_stops_all_after_saving(stage):
    launchers = stage.nodes(2)
    stage.running(2)
    launchers[1].terminate()
    for launcher in launchers:
        assert "Stopped at step 7" in launcher.ends_with(75).last_line
    assert f"Got SIGTERM on {socket.gethostname()}" in launchers[0].said
    assert stage.did("saved") == [0, 1] and recorded(stage).state == "stopped"


def test_a_dead_node_is_named_by_all_the_others(stage):
    leader, victim, other = stage.nodes(3)
    workers = stage.running(3)
    victim.kill()
    for launcher in (leader, other):
        assert "Node 1 " in launcher.ends_with(75).last_line and "has gone" in launcher.last_line
    assert all(is_gone(worker["pid"]) for worker in workers)


@pytest.mark.families
def test_a_frozen_leader_is_noticed(stage):
    leader, follower = stage.node(0), stage.node(1, peer_timeout=5)
    stage.running(2)
    leader.send_signal(signal.SIGSTOP)
    assert f"Node 0 ({socket.gethostname()}) has been silent for 5 s" in follower.ends_with(75).last_line


@pytest.mark.families
def test_a_frozen_worker_is_noticed_and_a_busy_one_is_not(stage):
    launcher = stage.start(nproc_per_node=2, peer_timeout=5)
    workers = stage.running(2)
    stage.order("hold the interpreter", 0)
    wait_until(lambda: stage.did("busy"))
    time.sleep(1)  # the busy one falls silent first
    os.kill(workers[1]["pid"], signal.SIGSTOP)
    assert "Rank 1 has been frozen" in launcher.ends_with(75).last_line


def test_under_torchrun_each_process_is_one_rank_and_no_more(stage):
    shared = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True", "WORLD_SIZE": "2"}
    shared |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(stage.port)}
    launchers = [stage.start(shared | {"RANK": "0", "LOCAL_RANK": "0"})]
    wait_until(lambda: "Waiting for" in launchers[0].said)
    launchers.append(stage.start(shared | {"RANK": "1", "LOCAL_RANK": "1"}))
    for launcher, worker in zip(launchers, stage.running(2), strict=True):
        assert [child.pid for child in psutil.Process(launcher.pid).children()] == [worker["pid"]]
        assert "TORCHELASTIC_USE_AGENT_STORE" not in worker["environ"]
    stage.order("finish", 0, 1)
    assert [launcher.wait() for launcher in launchers] == [0, 0]
