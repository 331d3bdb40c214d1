import json
import os
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings

from tests.launcher.nodelists import node_lists
from tests.launcher.stage import as_flags
from trainer.base.errors import BadInput
from trainer.cluster import environment
from trainer.cluster.gpus import Gpu
from trainer.cluster.hostfile import read_hostfile
from trainer.cluster.nodelist import expand_counts, expand_hosts
from trainer.cluster.sources import find_placement, kubernetes, reading
from trainer.config.groups.cluster import ClusterSettings


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setattr(reading, "visible_gpus", lambda: [Gpu("H100", 80 << 30, (9, 0))] * 4)


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


def place(environ="", **settings):
    return find_placement(ClusterSettings(**settings), variables(environ))


ALLOCATION = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-3] SLURM_PROCID=0 SLURM_NODEID=0 SLURM_TASKS_PER_NODE=1(x3)"
TASK = f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_NODEID=1 SLURM_LOCALID=0"
RANKS = "RANK=5 LOCAL_RANK=1 WORLD_SIZE=6 MASTER_ADDR=m MASTER_PORT=29400"
PODS = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=m MASTER_PORT=23456"
PET = "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=m PET_MASTER_PORT=29500"
POD = "JOB_COMPLETION_INDEX=1 HOSTNAME=dog-1"
FLAGS = {"num_machines": 2, "machine_rank": 1, "main_process_ip": "m"}

PLACES = {  # environment, settings: scheduler, master, world size, the ranks that this process starts
    "nothing": ("", {}, "local", "127.0.0.1", 4, [0, 1, 2, 3]),
    "a stray RANK": ("RANK=3", {"nproc_per_node": 1}, "local", "127.0.0.1", 1, [0]),
    "accelerate's flags": ("", FLAGS | {"num_processes": 4}, "flags", "m", 4, [2, 3]),
    "flags inside Slurm": (TASK, FLAGS, "flags", "m", 8, [4, 5, 6, 7]),
    "a task for each node": (TASK, {}, "slurm", "n1", 12, [4, 5, 6, 7]),
    "a faster network": (TASK, {"main_process_ip": "n1-ib"}, "slurm", "n1-ib", 12, [4, 5, 6, 7]),
    "a task for each GPU": (f"{TASK} SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_LOCALID=1", {}, "slurm", "n1", 5, [3]),
    "a smaller step": (
        f"{TASK} SLURM_STEP_NODELIST=n[2-3] SLURM_STEP_TASKS_PER_NODE=1(x2)",
        {},
        "slurm",
        "n2",
        8,
        [4, 5, 6, 7],
    ),
    "srun --mpi=pmix": (f"{TASK} PMIX_RANK=1", {}, "slurm", "n1", 12, [4, 5, 6, 7]),
    "enroot's hook": (f"{TASK} RANK=1 LOCAL_RANK=0 WORLD_SIZE=3 MASTER_ADDR=n1", {}, "slurm", "n1", 12, [4, 5, 6, 7]),
    "a batch script": ("SLURM_JOB_NODELIST=n1 SLURM_TASKS_PER_NODE=4", {}, "local", "127.0.0.1", 4, [0, 1, 2, 3]),
    "one node of an allocation": (ALLOCATION, {"num_machines": 1}, "local", "127.0.0.1", 4, [0, 1, 2, 3]),
    "mpirun -n 1 inside Slurm": (f"{TASK} OMPI_COMM_WORLD_SIZE=1", {}, "mpi", "127.0.0.1", 4, [0, 1, 2, 3]),
    "torchrun inside Slurm": (f"{TASK} {RANKS} LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x", {}, "torchrun", "m", 6, [5]),
    "deepspeed": (f"{RANKS} LOCAL_SIZE=2 CROSS_RANK=2", {}, "deepspeed", "m", 6, [5]),
    "another launcher": (f"{RANKS} LOCAL_WORLD_SIZE=2", {}, "external", "m", 6, [5]),
    "an operator that counts pods": (PODS, {}, "kubeflow", "m", 8, [4, 5, 6, 7]),
    "PyTorchJob 1.9": (f"{PODS} WORLD_SIZE=4 PET_NNODES=2 PET_NPROC_PER_NODE=2", {}, "kubeflow", "m", 4, [2, 3]),
    "a Service called master": (f"{PODS} MASTER_PORT=tcp://10.0.0.1:80", {}, "kubeflow", "m", 8, [4, 5, 6, 7]),
    "Kubeflow Trainer": (f"{POD} {PET} PET_NPROC_PER_NODE=auto", {}, "kubeflow", "m", 8, [4, 5, 6, 7]),
    "an Indexed Job": (POD, {"num_machines": 2}, "kubernetes", "dog-0.dog", 8, [4, 5, 6, 7]),
    "a sweep of pods": (POD, {"num_machines": 1}, "local", "127.0.0.1", 4, [0, 1, 2, 3]),
}


@pytest.mark.parametrize("case", PLACES)
def test_placements(case):
    environ, settings, *expected = PLACES[case]
    found = place(environ, **settings)
    ranks = [int(found.variables(local_rank)["RANK"]) for local_rank in found.local_ranks]
    assert [found.scheduler, found.master_addr, found.world_size, ranks] == expected
    assert not found.obstacle


@pytest.mark.parametrize(
    ("environ", "settings", "complaint"),
    [
        ("", {"num_machines": 2}, "--machine_rank and --main_process_ip"),
        ("", FLAGS | {"machine_rank": 2}, "This is node 2"),
        ("", FLAGS | {"num_processes": 3}, "multiple of 2"),
        ("", FLAGS | {"num_machines": 10**12}, "cannot have"),
        ("", {"nproc_per_node": 10**9}, "No node can run"),
        ("", {"gpu_ids": "0,0"}, "different numbers"),
        (TASK, {"num_machines": 2}, "--num_machines is 2"),
        (f"{TASK} SLURM_STEP_TASKS_PER_NODE=2(x3)", {"nproc_per_node": 4}, "--nproc_per_node is 4"),
        (f"{TASK} SLURM_NODEID=one", {}, "SLURM_NODEID"),
        (f"{RANKS} LOCAL_WORLD_SIZE=4", {}, "as many processes on every node"),
        (POD, {}, "DREAMFLEET_NUM_MACHINES"),
        (f"{POD} HOSTNAME=worker-node", {"num_machines": 2}, "hostNetwork"),
        (f"{PET} PET_NNODES=1:4", {}, "fixed size"),
    ],
)
def test_contradictions_are_refused(environ, settings, complaint):
    with pytest.raises(BadInput, match=complaint):
        place(environ, **settings)


@pytest.mark.parametrize("shell", ["", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=0 SLURM_PTY_PORT=4000"])
def test_a_shell_on_one_of_several_nodes_is_told_to_use_srun(shell):
    assert "srun" in place(f"{ALLOCATION} {shell}").obstacle


def test_a_jobset_pod_finds_its_subdomain_in_its_hosts_file(tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "HOSTS_FILE", tmp_path / "hosts")
    (tmp_path / "hosts").write_text("127.0.0.1\tlocalhost\n10.1.0.5\tset-w-0-1.set.ml.svc.cluster.local\tset-w-0-1\n")
    hosts = place("JOB_COMPLETION_INDEX=1 HOSTNAME=set-w-0-1", num_machines=2).hosts
    assert hosts == ("set-w-0-0.set.ml.svc.cluster.local", "set-w-0-1.set.ml.svc.cluster.local")


def test_gpu_ids_narrow_the_visible_gpus_but_never_widen_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with pytest.raises(BadInput, match="beyond"):
        place(gpu_ids="0")
    for settings, visible in (({"gpu_ids": "all"}, "2,3"), ({"gpu_ids": "3"}, "3"), ({"cpu": True}, "")):
        place(**settings)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize(
    "text",
    [
        "# DeepSpeed\na slots=2\n\nb slots=1  # spare\n",
        "a slots = 2 max_slots=8\nme@b slots=1",
        "a:2\nb:1:ifhn=b-ib\n",
        "a\na\nb:1\n",
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_hostfiles_in_every_form(tmp_path, text, encoding, newline):
    (tmp_path / "hosts").write_text(text, encoding=encoding, newline=newline)
    found = place(hostfile=str(tmp_path / "hosts"), machine_rank=1)
    assert found.hostfile == "a slots=2\nb slots=1\n" and found.variables(0)["RANK"] == "2"


def test_a_host_finds_its_own_line_and_bare_names_use_every_gpu(tmp_path):
    (tmp_path / "hosts").write_text(f"first\n{socket.gethostname().upper()}\n")
    found = place(hostfile=str(tmp_path / "hosts"))
    assert (found.node_rank, found.slots, found.master_addr) == (1, (4, 4), "first")


@pytest.mark.parametrize("text", ["", "a slots=0", "a slot=2", "a 4", "a:2 slots=2", "-oProxyCommand=x", "a slots=two"])
def test_bad_hostfiles(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(BadInput, match="HOST slots=N"):
        read_hostfile(str(tmp_path / "hosts"))


@given(node_lists())
@hypothesis_settings(derandomize=True, deadline=None, database=None, max_examples=60)
def test_a_node_list_expands_to_the_names_it_was_made_from(example):
    assert expand_hosts(example[0]) == example[1]


def test_several_brackets_suffixes_and_counts():
    assert expand_hosts("r[0-1]b[1,3]-ib,x") == ["r0b1-ib", "r0b3-ib", "r1b1-ib", "r1b3-ib", "x"]
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


ABSURD = ["n[1-99999999999]", "n" + "[0-99]" * 30, "n[1-" + "9" * 5000 + "]", "n[1-60000]," * 9999, "[" * 50000]


@pytest.mark.timeout(120)
@pytest.mark.parametrize("nodelist", [*ABSURD, "n[3-1]", "n[1-2", "n]1[", "n[]", "n[a-b]", "n[[1]]", ","], ids=len)
def test_absurd_and_broken_node_lists_are_refused(nodelist):
    with pytest.raises(BadInput, match="node list"):
        expand_hosts(nodelist)


def test_plan_for_512_nodes_does_not_import_torch(settings):
    environ = variables(f"{TASK} SLURM_JOB_NODELIST=n[001-512] SLURM_TASKS_PER_NODE=1(x512) SLURM_NODEID=511")
    program = "import sys; sys.modules['torch'] = None; from trainer.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "plan", "--json", *as_flags(settings(nproc_per_node=8))]
    plan = json.loads(subprocess.run(command, env=os.environ | environ, stdout=subprocess.PIPE, check=True).stdout)
    assert (plan["world_size"], plan["master_addr"], plan["ranks"][-1]["RANK"]) == (4096, "n001", "4095")
    assert plan["hostfile"].splitlines()[-1] == "n512 slots=8"


@pytest.mark.parametrize(
    ("environ", "quota", "threads"),
    [
        ("", "max 100000", 16),
        ("", "1200000 100000", 3),
        (f"{TASK} SLURM_CPUS_PER_TASK=24", "max 100000", 6),
        (f"{TASK} SLURM_CPUS_PER_TASK=5 SLURM_STEP_TASKS_PER_NODE=4(x3)", "max 100000", 5),
        ("OMP_NUM_THREADS=7", "max 100000", 7),
    ],
)
def test_workers_share_the_cpu_allowance(tmp_path, monkeypatch, environ, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(environment, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    each = environment.worker_variables(place(environ), "127.0.0.1", variables(environ))
    assert {values["OMP_NUM_THREADS"] for values in each.values()} == {str(threads)}
