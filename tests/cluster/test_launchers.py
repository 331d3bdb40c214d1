"""The job of the Slurm tests, started on the same two hosts in every other way."""

import json
import os
import signal
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.cluster.hosts import NODES
from tests.cluster.trial import ENTRYPOINT, VENV
from tests.launcher.stage import Puppets, wait_until

LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))


@pytest.fixture
def hostfile(trial, hosts):
    """As dreamfleet itself renders it."""
    (trial.folder / "nodes").write_text("n1\nn2\n")
    plan = hosts.run(
        VENV / "bin/dreamfleet",
        "plan",
        "--json",
        "--config",
        trial.config,
        "--hostfile",
        trial.folder / "nodes",
        node="n2",
    )
    (trial.folder / "hostfile").write_text(json.loads(plan)["hostfile"])
    return trial.folder / "hostfile"


def open_mpi(hosts, *arguments):
    options = ["--allow-run-as-root", "--mca", "plm_rsh_agent", hosts.ssh, "--mca", "btl", "self,tcp"]
    return hosts.start("mpirun.openmpi", *options, *arguments, node="n1", MPI4PY_LIBMPI=str(LIBRARIES / "libmpi.so.40"))


def mpich(hosts, *arguments):
    options = ["-launcher", "rsh", "-launcher-exec", hosts.ssh, "-hosts", ",".join(NODES)]
    library = hosts.folder / "libmpi.so.12"  # the name that mpi4py's wheel asks for, and that Debian does not provide
    if not library.exists():
        library.symlink_to(LIBRARIES / "libmpich.so.12")
    variables = {"MPI4PY_LIBMPI": str(library), "LD_LIBRARY_PATH": str(hosts.folder), "UCX_TLS": "self,tcp"}
    return hosts.start("mpirun.mpich", *options, *arguments, node="n1", **variables)


def test_open_mpi(trial, hosts, hostfile, undisturbed):
    open_mpi(hosts, "--hostfile", hostfile, VENV / "bin/dreamfleet", "--config", trial.config).ends_with(0)
    assert trial.weights() == undisturbed.weights()


def test_mpich(trial, hosts, undisturbed):
    mpich(hosts, "-n", 2, VENV / "bin/dreamfleet", "--config", trial.config).ends_with(0)
    assert trial.weights() == undisturbed.weights()


def test_mpich_with_a_process_for_each_gpu(trial, hosts):
    trial.puppets.order("finish", 0, 1, 2, 3)
    mpich(hosts, "-n", 4, trial.venv("puppet") / "bin/dreamfleet", "--config", trial.config).ends_with(0)
    places = [(each["environ"]["GROUP_RANK"], each["environ"]["LOCAL_RANK"]) for each in trial.puppets.running(4)]
    assert places == [("0", "0"), ("0", "1"), ("1", "0"), ("1", "1")]


def test_mpich_does_not_hang_when_it_is_finalised(hosts):
    """Without the pause before that, about one launch in three does."""
    for _ in range(12):
        exchange = "from trainer.cluster.sources import mpi; mpi._exchange()"
        mpich(hosts, "-n", 4, sys.executable, "-c", exchange).ends_with(0)


def test_workers_do_not_inherit_open_mpis_binding_to_one_core(trial, hosts):
    program = trial.venv("puppet") / "bin/dreamfleet"
    mpirun = open_mpi(hosts, "-n", 1, "--bind-to", "hwthread", program, "--config", trial.config)
    (worker,) = trial.puppets.running(1)
    cpus = hosts.run(sys.executable, "-c", f"import os; print(len(os.sched_getaffinity({worker['pid']})))")
    trial.puppets.order("finish", 0)
    mpirun.ends_with(0)
    assert int(cpus) >= len(os.sched_getaffinity(0))


def test_sigusr1_to_mpirun_stops_with_a_save(trial, hosts, hostfile):
    program = trial.venv("puppet") / "bin/dreamfleet"
    mpirun = open_mpi(hosts, "--hostfile", hostfile, "--map-by", "ppr:1:node", program, "--config", trial.config)
    trial.puppets.running(2)
    psutil.Process(mpirun.pid).children()[0].send_signal(signal.SIGUSR1)  # past nsenter
    mpirun.ends_with(75)
    assert trial.puppets.did("saved") == [0, 1]


STOCK_LAUNCHERS = {
    "torchrun": "torchrun --nnodes 2 --nproc-per-node 1 --node-rank {rank} --master-addr n1",
    "accelerate": "accelerate launch --multi_gpu --num_machines 2 --num_processes 2 --machine_rank {rank} "
    "--main_process_ip n1 --main_process_port 29500",
    "deepspeed": "deepspeed --hostfile {hostfile} --no_ssh --node_rank {rank} --master_addr n1",
}


@pytest.mark.parametrize("launcher", STOCK_LAUNCHERS)
def test_stock_launchers(trial, hosts, hostfile, undisturbed, launcher):
    nodes = []
    for rank, node in enumerate(NODES):
        program, *options = (word.format(rank=rank, hostfile=hostfile) for word in STOCK_LAUNCHERS[launcher].split())
        command = [VENV / "bin" / program, *options, ENTRYPOINT, "train", "--config", trial.config]
        nodes.append(hosts.start(*command, node=node))
    for node in nodes:
        node.ends_with(0)
    assert trial.weights() == undisturbed.weights()


def test_cutting_a_link_ends_both_sides_with_75(trial, hosts, hostfile):
    """Rank 0 is then inside a real collective, which would wait for a week."""
    command = [trial.venv("pausing") / "bin/dreamfleet", "--config", trial.config, "--hostfile", hostfile]
    leader, cut_off = (hosts.start(*command, node=node) for node in NODES)
    wait_until(lambda: (trial.puppets.folder / "paused").exists() or leader.poll() is not None)
    hosts.run("ip", "link", "set", "to-n2", "down")
    try:
        assert "Node 1 (n2) has been silent for 40 s" in leader.ends_with(75).last_line
        assert "Node 0 (n1) has been silent for 40 s" in cut_off.ends_with(75).last_line
    finally:
        hosts.run("ip", "link", "set", "to-n2", "up")


def test_a_name_that_resolves_late_is_waited_for(trial, hosts):
    trial.puppets.order("finish", 0, 1)
    flags = ["--config", trial.config, "--num_machines=2", "--main_process_ip=latecomer"]
    command = [trial.venv("puppet") / "bin/dreamfleet", *flags]
    leader, follower = (hosts.start(*command, f"--machine_rank={rank}", node=node) for rank, node in enumerate(NODES))
    wait_until(lambda: "its name does not resolve" in follower.said)
    hosts.run("sh", "-c", "echo 10.77.0.11 latecomer >>/etc/hosts")
    assert "finished" in leader.ends_with(0).last_line
    follower.ends_with(0)


def test_two_jobs_on_the_same_hosts_with_no_port_given(trial, hosts, hostfile):
    stages = {name: Puppets(trial.folder / name) for name in ("first", "second")}

    def start(name, node):
        program = trial.venv("puppet", stages[name]) / "bin/dreamfleet"
        flags = ["--config", trial.config, "--hostfile", hostfile, "--output_dir", trial.folder / f"output-{name}"]
        return hosts.start(program, *flags, node=node)

    leaders = [start(name, "n1") for name in stages]
    wait_until(lambda: all("Waiting for 1 of 2 nodes: n2" in leader.said for leader in leaders))
    followers = [start(name, "n2") for name in stages]
    ports = [{worker["environ"]["MASTER_PORT"] for worker in stage.running(2)} for stage in stages.values()]
    assert len(ports[0]) == len(ports[1]) == 1 and ports[0] != ports[1]
    for stage in stages.values():
        stage.order("finish", 0, 1)
    for launcher in (*leaders, *followers):
        launcher.ends_with(0)
