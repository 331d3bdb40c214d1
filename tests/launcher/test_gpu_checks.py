"""Real commands on a stand-in libcuda. The workers are puppets, since it can describe GPUs but not compute."""

import json
import os
import subprocess
import sys

import pytest

from tests.launcher.stage import Process, as_flags
from trainer.cluster import environment, sharing
from trainer.cluster.gpus import Gpu
from trainer.cluster.placement import Placement
from trainer.config import Settings
from trainer.plan import hardware

LIBCUDA = """
#include <stdlib.h>
#include <string.h>
static int get(const char *name) { return atoi(getenv(name)); }
int cuInit(int flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? 100 : get("STANDIN_ERROR");
}
int cuDriverGetVersion(int *out) { *out = get("STANDIN_CUDA"); return 0; }
int cuDeviceGetCount(int *out) { *out = get("STANDIN_GPUS"); return 0; }
int cuDeviceGet(int *out, int ordinal) { *out = ordinal; return 0; }
int cuDeviceGetName(char *out, int size, int device) { strcpy(out, "Stand-in GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t *out, int device) { *out = 80UL << 30; return 0; }
int cuDeviceGetAttribute(int *out, int which, int device) {
    *out = which == 75 ? get("STANDIN_SM") / 10 : get("STANDIN_SM") % 10;
    return 0;
}
"""
CUDA_13 = ("13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120")
CUDA_12 = ("12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90")
H100 = Gpu("NVIDIA H100 80GB HBM3", 80 << 30, (9, 0))


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libcuda")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", folder / "libcuda.so.1", "-"]
    subprocess.run(command, input=LIBCUDA, text=True, check=True)
    return folder


@pytest.fixture
def machine(libcuda, tmp_path):
    """The variables of a machine with this driver, these GPUs and this build of torch (None: the real one)."""

    def machine(cuda=13000, gpus=1, sm=90, error=0, torch=CUDA_13):
        values = {"CUDA": cuda, "GPUS": gpus, "SM": sm, "ERROR": error}
        environ = {f"STANDIN_{name}": str(value) for name, value in values.items()}
        if torch:
            (package := tmp_path / "site/torch").mkdir(parents=True, exist_ok=True)
            (package / "version.py").write_text(f"__version__ = '2.14.1'\ncuda = {torch[0]!r}\n")
            (package / "__init__.py").write_text(f"class _C:\n    _cuda_getArchFlags = lambda: {torch[1]!r}\n")
            environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(package.parent), os.getenv("PYTHONPATH"))))
        return environ | {"LD_LIBRARY_PATH": str(libcuda), "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}

    return machine


@pytest.fixture
def dreamfleet(tmp_path):
    def dreamfleet(environ, *arguments):
        command = [sys.executable, "-m", "trainer", *arguments]
        return Process(command, tmp_path / f"{arguments[0]}.log", env=os.environ | environ)

    return dreamfleet


def trains(stage, launchers, ranks):
    """Let the job finish, and return its workers' variables."""
    stage.order("finish", *range(ranks))
    for launcher in launchers:
        launcher.ends_with(0)
    return [worker["environ"] for worker in stage.running(ranks)]


def refused(stage, launchers, code=2):
    stage.order("finish", 0, 1, 2)  # so that a job that does start also ends
    lines = [launcher.ends_with(code).last_line for launcher in launchers]
    assert not stage.did("running")
    return lines[0]


def one_launcher_each(stage, environ, source):
    def variables(rank):
        if source == "torchrun":
            found = Placement("", ("localhost",), (2,), 0, "127.0.0.1", stage.port).variables(rank)
            return found | {"TORCHELASTIC_RUN_ID": stage.folder.parent.name, "GROUP_WORLD_SIZE": "1"}
        task = {"STEP_ID": "0", "STEP_NODELIST": "localhost", "STEP_TASKS_PER_NODE": "2", "LOCALID": str(rank)}
        return {f"SLURM_{name}": value for name, value in task.items()}

    return [stage.start(environ | variables(rank), main_process_port=stage.port) for rank in range(2)]


def test_more_workers_than_gpus_are_refused(stage, machine):
    assert "3 workers and 2 visible GPUs" in refused(stage, [stage.start(machine(gpus=2), nproc_per_node=3)])


def test_more_launchers_than_gpus_are_refused(stage, machine):
    launchers = one_launcher_each(stage, machine() | {"SLURM_GPUS_PER_TASK": "1"}, "torchrun")
    assert "2 workers and 1 visible GPU" in refused(stage, launchers)


@pytest.mark.parametrize(
    ("scheduler", "seen", "environ", "is_refused"),
    [
        ("mpi", 1, {}, True),
        ("mpi", 1, {"CUDA_VISIBLE_DEVICES": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, True),
        ("mpi", 1, {"CUDA_VISIBLE_DEVICES": "3"}, False),
        ("mpi", 1, {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, False),
        ("slurm", 2, {"SLURM_TRES_PER_TASK": "cpu=8"}, True),
        ("slurm", 2, {"SLURM_TRES_BIND": "gres/gpu:per_task:2"}, False),
    ],
)
def test_the_last_of_four_launchers_counts_the_nodes_gpus(monkeypatch, scheduler, seen, environ, is_refused):
    monkeypatch.setattr(sharing, "visible_gpus", lambda: [H100] * seen)
    placement = Placement(scheduler, ("a",), (4,), 0, "a", 29500, local_rank=3)
    assert bool(sharing.too_few_gpus(placement, environ)) == is_refused


@pytest.mark.parametrize("more", [{}, {"SLURM_GPUS_PER_TASK": "1", "DREAMFLEET_SHARE_GPUS": "true"}])
def test_tasks_that_each_see_their_own_gpu_are_not_refused(stage, machine, more):
    workers = trains(stage, one_launcher_each(stage, machine() | more, "slurm"), 2)
    assert not any("NCCL_HOSTID" in worker for worker in workers)


@pytest.mark.parametrize("as_nodes", [False, True])
def test_workers_that_share_a_gpu_are_separate_hosts_to_nccl(stage, machine, monkeypatch, as_nodes):
    for name, value in machine().items():
        monkeypatch.setenv(name, value)
    launchers = stage.nodes(2, share_gpus=True) if as_nodes else [stage.start(nproc_per_node=2, share_gpus=True)]
    workers = trains(stage, launchers, 2)
    assert len({worker["NCCL_HOSTID"] for worker in workers}) == 2
    assert {(worker["NCCL_SOCKET_IFNAME"], worker["NCCL_IB_DISABLE"]) for worker in workers} == {("lo", "1")}


def test_sharing_leaves_alone_real_networks_the_users_variables_and_enough_gpus(monkeypatch):
    def nccl(slots, **environ):
        placement = Placement("slurm", ("a", "b"), (slots, slots), 1, "a", 29500)
        values = environment.worker_variables(placement, "192.0.2.1", environ, share_gpus=True)[0]
        return {name: value for name, value in values.items() if name.startswith("NCCL_")}

    monkeypatch.setattr(sharing, "visible_gpus", lambda: [H100] * 2)
    assert nccl(2) == {}
    assert nccl(3, NCCL_IB_DISABLE="0") == {"NCCL_HOSTID": "dreamfleet-rank-3", "NCCL_IB_DISABLE": "0"}


@pytest.mark.parametrize(
    ("workers", "share_gpus", "gib"), [(2, True, 80), (3, True, 40), (8, True, 20), (8, False, 80)]
)
def test_the_planner_divides_a_gpu_among_its_workers(monkeypatch, settings, workers, share_gpus, gib):
    for module in (sharing, hardware):
        monkeypatch.setattr(module, "visible_gpus", lambda: [H100] * 2)
    placement = Placement("local", ("a",), (workers,), 0, "a", 29500)
    found = hardware.Hardware.find(Settings(**settings(share_gpus=share_gpus)), placement, described=False)
    assert (found.gpu_memory, found.has_fast_links) == (gib << 30, gib == 80)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ({"cuda": 12020}, ["too old", "CUDA 13.0", "up to 12.2", "use the CUDA 12 image", "580"]),
        ({"cuda": 12080, "sm": 100}, ["too old", "fits, or update the driver to 580 or newer for the default image"]),
        ({"sm": 70}, ["no kernels", "(sm_70)", "use the CUDA 12 image: see"]),
        ({"sm": 100, "torch": CUDA_12}, ["no kernels", "(sm_100)", "use the default image"]),
        ({"sm": 70, "cuda": 12020, "torch": ("12.6", "sm_60 compute_60")}, ["no kernels"]),
        ({"sm": 61}, ["no kernels", "Neither image"]),
        ({"torch": (None, None)}, ["without CUDA", "--cpu"]),
    ],
)
def test_gpus_that_torch_cannot_use_are_refused_before_the_model_is_looked_for(stage, machine, kind, words):
    line = refused(stage, [stage.start(machine(**kind), pretrained_model_name_or_path="absent/model", zero_stage=2)])
    assert all(word in line for word in words), line


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ({"cuda": 12020, "sm": 70, "torch": CUDA_12}, {}),  # minor version compatibility
        ({"sm": 130}, {}),  # through PTX
        ({"sm": 61, "torch": CUDA_12}, {}),
        ({"cuda": 12020}, {"cpu": True}),
        ({"error": 803}, {"cpu": True}),
    ],
)
def test_what_can_run_is_not_refused(stage, machine, kind, flags):
    trains(stage, [stage.start(machine(**kind), **flags)], 1)


def test_a_broken_driver_does_not_mean_the_cpu(stage, machine):
    assert "error 803" in refused(stage, [stage.start(machine(error=803))], code=1)


def test_gpus_that_were_granted_but_are_not_visible_are_mentioned(stage, machine):
    launcher = stage.start(machine(error=100))
    trains(stage, [launcher], 1)
    assert "was given GPUs but sees none" in launcher.said


def test_the_real_torch_is_asked_for_its_kernels(stage, machine):
    import torch

    if not torch.version.cuda or "sm_70" in torch._C._cuda_getArchFlags():
        pytest.skip("needs a CUDA build of torch without Volta")
    assert torch._C._cuda_getArchFlags() in refused(stage, [stage.start(machine(sm=70, torch=None))])


@pytest.mark.parametrize(("kind", "workers"), [({"cuda": 12020}, 1), ({"sm": 70}, 1), ({}, 2)])
def test_doctor_refuses_as_train_does_and_plan_only_warns(stage, machine, dreamfleet, kind, workers):
    environ, flags = machine(**kind), as_flags(stage.settings | {"nproc_per_node": workers})
    line = refused(stage, [stage.start(environ, nproc_per_node=workers)])
    doctor = dreamfleet(environ, "doctor", *flags).ends_with(2)
    assert doctor.last_line == line and "scratch disk" in doctor.said
    said = dreamfleet(environ, "plan", "--json", *flags).ends_with(0).said
    assert line.removeprefix("dreamfleet: error: ") in said
    assert json.loads(said[said.index("{\n") :])["world_size"] == workers


def test_sample_refuses_an_old_driver_unless_asked_for_the_cpu(machine, dreamfleet, tmp_path):
    command = (machine(cuda=12020), "sample", str(tmp_path), "--prompt", "a dog")
    assert "driver is too old" in dreamfleet(*command).ends_with(2).last_line
    assert "not the output of a run" in dreamfleet(*command, "--cpu").ends_with(2).last_line


@pytest.mark.families
def test_demo_refuses_an_old_driver_unless_asked_for_the_cpu(machine, dreamfleet, tmp_path):
    flags = as_flags({"output_dir": tmp_path / "output", "work_dir": tmp_path / "work", "resolution": 41})
    command = (machine(cuda=11080, torch=None), "demo", *flags)
    assert "give --cpu" in dreamfleet(*command).ends_with(2).last_line  # also with a torch built without CUDA
    assert "--resolution that divides" in dreamfleet(*command, "--cpu").ends_with(2).last_line


@pytest.mark.parametrize(("workers", "code", "text"), [(2, 75, "NCCL's watchdog"), (1, 1, "killed by SIGABRT")])
def test_an_abort_among_gpu_ranks_asks_for_a_restart(stage, machine, workers, code, text):
    launcher = stage.start(machine(gpus=workers))
    stage.running(workers)
    stage.order("abort", 0)
    assert text in launcher.ends_with(code).last_line
