"""R2 and GCS allow one write a second to a key. These run at the real interval, against a bucket that enforces it."""

import os
import threading
from contextlib import ExitStack, suppress

import pytest

from trainer.base.errors import Stopped
from trainer.base.storage import open_store, rate_limit, s3
from trainer.commands import launch
from trainer.state.claim import claim

from .buckets import WriteLimit
from .launchers import start_nodes

REAL_INTERVAL = rate_limit.WRITE_INTERVAL


@pytest.fixture
def limit(bucket, monkeypatch):
    monkeypatch.setattr(rate_limit, "WRITE_INTERVAL", REAL_INTERVAL)
    bucket.proxy.fault = WriteLimit()
    return bucket.proxy.fault


def _sign_as_this_node():
    os.environ["AWS_ACCESS_KEY_ID"] = f"node-{os.getpid()}"


def _start_no_workers():
    _sign_as_this_node()
    launch.run_workers = lambda *arguments, **options: None


def run_within(limit, job, folder, nodes, before):
    with ExitStack() as stack:
        launchers = start_nodes(stack, job, folder, nodes, before=before)
        assert [launcher.wait() for launcher in launchers] == [0] * nodes, launchers[0].log.read_text()
    assert limit.refused == []
    assert [key for key, writers in limit.writers.items() if len(writers) > 1] == []
    assert len(set().union(*limit.writers.values())) == nodes


@pytest.mark.families
def test_sixteen_launchers_start(bucket, limit, settings, tmp_path):
    run_within(limit, settings("sd", output_dir=bucket.url()), tmp_path, 16, _start_no_workers)
    assert bucket.keys() == ["output/.dreamfleet/run.json"]


@pytest.mark.families
def test_two_nodes_train_with_class_images_previews_and_pruning(bucket, limit, settings, tmp_path):
    job = settings(output_dir=bucket.url(), rank=2, zero_stage=3, max_train_steps=2, report_to="tensorboard")
    job |= {"checkpointing_steps": 1, "checkpoints_total_limit": 1, "dino_model": "none", "clip_model": "none"}
    job |= {"validation_prompt": "sks", "validation_steps": 1, "num_validation_images": 1, "num_class_images": 2}
    job |= {"with_prior_preservation": True, "class_prompt": "a toy", "class_data_dir": bucket.url("class")}
    run_within(limit, job, tmp_path, 2, _sign_as_this_node)


def test_a_lease_is_taken_over_a_second_after_its_release(bucket, limit, toy_job):
    job = toy_job(output_dir=bucket.url())
    for _ in range(2):
        with suppress(Stopped), claim(job, True, threading.Event()):
            raise Stopped
        rate_limit._written_at.clear()  # as in another process
    assert limit.refused == []


def test_a_multipart_upload_and_its_marker_keep_to_the_limit(bucket, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART", 1)
    (tmp_path / "file").write_bytes(b"content")
    open_store(bucket.url()).upload("file", tmp_path / "file")
    assert (limit.refused, bucket.keys(), bucket.proxy.multipart_keys) == ([], ["output/file"], {"output/file"})


def test_a_write_that_is_refused_as_too_soon_is_repeated(bucket):
    answers = iter([429, None])
    bucket.proxy.fault = lambda request: next(answers)
    open_store(bucket.url()).write("key", b"")
    assert bucket.keys() == ["output/key"]
