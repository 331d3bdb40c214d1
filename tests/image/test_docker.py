import json

from tests.image.engine import docker
from tests.image.jobs import USER, WEIGHTS, assert_same_weights, container, train_flags
from tests.image.processes import PATIENCE, wait_for


def start(data, *flags, **settings) -> str:
    return docker("run", "--detach", *container(data, *flags), *train_flags(**settings)).stdout.strip()


def logs(name: str) -> str:
    result = docker("logs", name)
    return result.stdout + result.stderr


def exit_code(name: str) -> int:
    return int(docker("wait", name, timeout=PATIENCE).stdout)


def is_running(name: str) -> bool:
    return docker("inspect", "--format={{.State.Running}}", name).stdout.strip() == "true"


def test_the_demo_runs_offline_with_nothing_mounted(data, tmp_path):
    docker("run", *container(None, "--name=demo", "--network=none"), "demo", "--max_train_steps=10")
    docker("cp", "demo:/data", tmp_path / "result")
    assert list((tmp_path / "result").rglob("model_index.json"))
    assert list((tmp_path / "result").rglob("*.png"))


def test_docker_stop_leaves_a_checkpoint_and_exit_code_75(data):
    name = start(data, "--network=none", nproc_per_node=2, max_train_steps=100_000, checkpointing_steps=100_000)
    metrics = data / "output/metrics.jsonl"
    wait_for(lambda: not is_running(name) or (metrics.exists() and metrics.stat().st_size), "the first step")
    docker("stop", f"--time={PATIENCE}", name)
    assert exit_code(name) == 75, logs(name)

    last_step = json.loads(metrics.read_text().splitlines()[-1])["step"]
    status = json.loads(docker("run", "--rm", "--network=none", *container(data), "status", "output", "--json").stdout)
    assert (status["state"], status["checkpoints"]) == ("stopped", [last_step])
    assert metrics.stat().st_uid == USER


def test_two_containers_train_as_two_ranks_in_one_do(data, undisturbed):
    docker("network", "create", "--internal", "nodes")
    cluster = {"num_machines": 2, "main_process_ip": "node0"}
    # The second node comes first, and must wait for a name that does not resolve yet.
    nodes = [
        start(data, "--network=nodes", f"--name=node{rank}", f"--hostname=node{rank}", machine_rank=rank, **cluster)
        for rank in (1, 0)
    ]
    assert [exit_code(node) for node in nodes] == [0, 0], "\n".join(map(logs, nodes))
    assert_same_weights((data / "output" / WEIGHTS).read_bytes(), undisturbed)


def test_a_folder_that_the_user_cannot_write_is_bad_input(data):
    data.chmod(0o755)
    result = docker("run", "--rm", "--network=none", *container(data), *train_flags(), check=False)
    assert result.returncode == 2
    assert "/data/output" in result.stderr
    assert "Traceback" not in result.stderr
