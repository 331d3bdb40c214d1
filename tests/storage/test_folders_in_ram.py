"""Files in a tmpfs count against the job's memory limit, whatever size the tmpfs claims to have."""

import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from trainer.base import memory
from trainer.base.errors import BadInput
from trainer.base.storage.scratch import require_space
from trainer.cluster.placement import Placement
from trainer.config import Settings
from trainer.plan.memory import HOST_RUNTIME
from trainer.plan.prepare import prepare


@pytest.fixture
def ram():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def limit_memory(tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "memory.stat").write_text("anon 0\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40, total=2**40))
    return lambda size: (tmp_path / "memory.max").write_text(str(size))


def test_what_is_written_to_ram_must_fit_the_memory_limit(ram, tmp_path, limit_memory):
    limit_memory(10**6)
    (tmp_path / "link").symlink_to(ram)
    for folder in (ram / "not/yet/made", tmp_path / "link"):
        with pytest.raises(BadInput, match=r"in RAM.* 1.0 MB.* 2.0 MB.*HF_HOME"):
            require_space(folder, 2 * 10**6, "the model", "HF_HOME")
        require_space(folder, 10**6, "the model", "HF_HOME")
    require_space(Path(__file__).parent, 2 * 10**6, "the model", "HF_HOME")


@pytest.mark.parametrize(
    ("setting", "notice"),
    [("pretrained_model_name_or_path", "the model takes"), ("output_dir", "--output_dir"), ("work_dir", "--work_dir")],
)
def test_files_in_ram_that_leave_the_workers_too_little_are_reported_at_the_start(
    settings, ram, limit_memory, caplog, monkeypatch, setting, notice
):
    def warnings(limit):
        caplog.clear()
        limit_memory(limit)
        prepare(Settings(**values), Placement("test", ("host",), (2,), 0, "127.0.0.1", 0))
        return [message for message in caplog.messages if "in RAM" in message]

    values = settings()
    if setting == "pretrained_model_name_or_path":
        shutil.copytree(values[setting], ram / "folder")
    if setting == "work_dir":  # where checkpoints wait for a bucket, which is not asked here
        values["output_dir"] = "s3://bucket/run"
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        monkeypatch.setattr(sys.modules[prepare.__module__], "continuing", lambda settings: (settings, None))
    values[setting] = str(ram / "folder")
    [warning] = warnings(2 * HOST_RUNTIME - 1)
    assert notice in warning
    assert not warnings(4 * HOST_RUNTIME)
