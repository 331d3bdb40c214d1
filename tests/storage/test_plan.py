"""`plan` on an output that already holds a run."""

import json
import shutil
import threading

import pytest

from tests.launcher.stage import as_flags
from trainer import cli
from trainer.plan import continuing

from . import toy


@pytest.fixture
def plan(settings, capsys, monkeypatch):
    monkeypatch.setattr("trainer.cli.setup_logging", lambda: None)

    def plan(output):
        flags = as_flags(settings("sd", output_dir=output))
        capsys.readouterr()
        assert cli.main(["plan", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["layout"]

    return plan


def test_plan_shows_the_layout_that_a_resumed_run_takes_and_writes_nothing(plan, store, toy_job, tmp_path):
    assert not plan(store.url())["eight_bit_adam"]
    assert not store.list() and not (tmp_path / "output").exists()
    toy.run(toy_job(output_dir=store.url(), use_8bit_adam=True), 1)
    before = store.list()

    layout = plan(store.url())

    assert layout["eight_bit_adam"] and layout == toy_job(output_dir=store.url()).layout.model_dump()
    assert store.list() == before


def test_the_named_checkpoint_decides_on_8_bit_adam_until_the_run_has_gone_on_from_it(toy_job, tmp_path):
    toy.run(toy_job(name="source", use_8bit_adam=True), 1)
    toy.run(toy_job(), 5)
    named = {"resume_from_checkpoint": str(tmp_path / "source/checkpoint-1")}
    assert toy_job(**named).layout.eight_bit_adam
    toy.run(toy_job(**named), 2)
    shutil.rmtree(tmp_path / "source")
    assert toy_job(**named).layout.eight_bit_adam


@pytest.mark.parametrize("fault", [403, "drop", "silence"])
def test_plan_does_without_an_output_that_it_cannot_read(plan, bucket, monkeypatch, caplog, fault):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(continuing, "GLANCE_SECONDS", 0.1 if fault == "silence" else 600)
    over = threading.Event()
    bucket.proxy.fault = lambda request: over.wait() and 403 if fault == "silence" else fault
    try:
        assert not plan(bucket.url())["eight_bit_adam"]
    finally:
        over.set()
    assert "plan is for a new run" in caplog.text
