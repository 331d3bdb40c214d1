"""There is no GPU and no RDMA adapter here, so these run on made-up drivers, sysfs entries and NCCL logs."""

import os
from types import SimpleNamespace

import pytest

from trainer.cluster import fabric, gpus, sharing
from trainer.cluster.gpus import Driver, Gpu
from trainer.cluster.placement import Placement
from trainer.commands.doctor import node

H100 = Gpu("NVIDIA H100", 80 << 30, (9, 0))
TWO_NODES = Placement("slurm", ("a", "b"), (2, 2), 0, "a", 29500)


@pytest.fixture
def infiniband(tmp_path, monkeypatch):
    for adapter, state in (("mlx5_0", "4: ACTIVE\n"), ("mlx5_1", "1: DOWN\n")):
        (tmp_path / adapter / "ports/1").mkdir(parents=True)
        (tmp_path / adapter / "ports/1/state").write_text(state)
    monkeypatch.setattr(fabric, "ADAPTERS", tmp_path)
    monkeypatch.setattr(fabric, "DEVICE_FILES", tmp_path / "unmounted")
    monkeypatch.setattr(fabric, "visible_gpus", lambda: [H100] * 2)


def test_the_driver_is_asked_for_its_gpus(monkeypatch):
    def answering(answer):
        return lambda pointer, *arguments: setattr(pointer._obj, "value", answer(*arguments))

    cuda = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDriverGetVersion=answering(lambda: 12080),
        cuDeviceGetCount=answering(lambda: 2),
        cuDeviceGet=answering(lambda ordinal: ordinal),
        cuDeviceGetName=lambda buffer, size, device: setattr(buffer, "value", b"GPU %d" % device),
        cuDeviceTotalMem_v2=answering(lambda device: 80 << 30),
        cuDeviceGetAttribute=answering(lambda attribute, device: {75: 8, 76: 6}[attribute]),
    )
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: cuda)
    assert gpus._ask_driver() == {"cuda": (12, 8), "gpus": [("GPU 0", 80 << 30, [8, 6]), ("GPU 1", 80 << 30, [8, 6])]}
    cuda.cuInit = lambda flags: 803
    assert "803" in gpus._ask_driver()["error"]


@pytest.mark.parametrize("chosen", ["Socket", "IB"])
def test_training_warns_when_nccl_chooses_sockets(infiniband, tmp_path, caplog, chosen):
    watch = fabric.FabricWatch(TWO_NODES, tmp_path, {})
    with open(watch.variables["NCCL_DEBUG_FILE"], "w") as log:  # noqa: PTH123
        log.write(f"a:1:1 [0] NCCL INFO NET/Socket : Using [0]eth0\na:1:1 [0] NCCL INFO Using network {chosen}\n")
    watch.poll()
    assert ("plain sockets, although this node has mlx5_0. " in caplog.text) == (chosen == "Socket")


def test_the_users_own_nccl_logging_is_left_alone(infiniband, tmp_path, caplog):
    assert not fabric.FabricWatch(TWO_NODES, tmp_path, {"NCCL_DEBUG": "WARN", "NCCL_IB_DISABLE": "1"}).variables
    assert "NCCL_IB_DISABLE=1 forbids it" in caplog.text


def test_small_shared_memory_is_mentioned_at_once(infiniband, monkeypatch, caplog):
    monkeypatch.setattr(fabric, "shared_memory", lambda: 64 << 20)
    fabric.warn_of_small_shared_memory(TWO_NODES)
    assert "64 MiB" in caplog.text and "--shm-size" in caplog.text


def test_each_of_the_doctors_findings_comes_with_its_fix(infiniband, tmp_path, monkeypatch):
    monkeypatch.setattr(node, "driver", lambda: Driver((13, 0), (H100,)))
    monkeypatch.setattr(sharing, "visible_gpus", lambda: [H100])
    monkeypatch.setattr(fabric, "shared_memory", lambda: 64 << 20)
    (tmp_path / "file").touch()
    found = {each.topic: each for each in node.check_node(TWO_NODES, tmp_path, str(tmp_path / "file/output"))}
    levels = {topic: found[topic].level for topic in ("driver", "GPUs", "/dev/shm", "network", "output")}
    assert levels == {
        "driver": "ok",
        "GPUs": "problem",
        "/dev/shm": "warning",
        "network": "warning",
        "output": "problem",
    }
    assert all(each.fix for each in found.values() if each.level != "ok")

    assert node.check_node(TWO_NODES, tmp_path, str(tmp_path / "output"))[-1].level == "ok"
    assert not [name for _, _, names in os.walk(tmp_path / "output") for name in names]
