"""Every transfer rides out a short outage. A wrong endpoint or wrong credentials fail at once."""

import threading

import pytest

from tests.harness import metrics, train
from trainer.base.errors import Exit, Failure, Stopped
from trainer.base.storage import local_copy, open_store, retry
from trainer.cli import main
from trainer.state.claim import claim
from trainer.state.output import Output

from . import toy
from .buckets import Outage


@pytest.fixture(autouse=True)
def only_our_own_retries(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)


def test_class_images_are_uploaded(bucket, settings):
    outage = bucket.proxy.fault = Outage(lambda request: request.puts("class-"))
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "class_data_dir": bucket.url("class")}
    output = train(**settings(rank=2, max_train_steps=1, num_class_images=2, **prior))
    assert (outage.refused, len(bucket.keys()), len(metrics(output))) == ({"PUT"}, 2, 1)


def test_inputs_are_mirrored(bucket, tmp_path):
    open_store(bucket.url()).write("photo.jpg", b"photo")
    outage = bucket.proxy.fault = Outage(after=1)
    assert (local_copy(bucket.url(), tmp_path) / "photo.jpg").read_bytes() == b"photo"
    assert "GET" in outage.refused


def test_metrics_are_retrieved(bucket, toy_job):
    output = Output(toy_job(output_dir=bucket.url()))
    output.store.write("metrics.jsonl", b"rows")
    outage = bucket.proxy.fault = Outage()
    assert output.retrieve("metrics.jsonl").read_bytes() == b"rows"
    assert outage.refused


@pytest.mark.parametrize("fragment", ["run.json", "list-type", "manifest.json", "shard-"])
def test_a_checkpoint_is_restored(bucket, toy_job, fragment):
    job = toy_job(output_dir=bucket.url())
    toy.run(job, 1)
    outage = bucket.proxy.fault = Outage(lambda request: fragment in request.path)
    assert (toy.run(job), outage.refused) == (1, {"GET"})


def test_the_output_is_claimed_unless_a_signal_comes_first(bucket, toy_job):
    job, stop = toy_job(output_dir=bucket.url()), threading.Event()
    outage = bucket.proxy.fault = Outage()
    with claim(job, True, stop):
        assert outage.refused == {"GET", "PUT", "DELETE"}
    bucket.proxy.fault = lambda request: stop.set() or 503
    with pytest.raises(Stopped), claim(job, True, stop):
        pytest.fail("claimed")


def test_fetch_copies_a_model(bucket, miniature, tmp_path):
    outage = bucket.proxy.fault = Outage(after=1)
    assert main(["fetch", str(miniature("sd")), bucket.url(), "--work_dir", str(tmp_path)]) == 0
    assert outage.refused == {"GET", "PUT", "DELETE"} and open_store(bucket.url()).list("model_index.json")


def test_export_reads_and_writes(bucket, settings):
    job = settings(rank=2, max_train_steps=1)
    for file in (train(**job) / "checkpoint-1").iterdir():
        open_store(bucket.url()).upload(file.name, file)
    outage = bucket.proxy.fault = Outage(
        lambda request: request.path.endswith(".safetensors") and "?" not in request.path
    )
    assert main(["export", bucket.url(), bucket.url("lora"), "--work_dir", job["work_dir"]]) == 0
    assert outage.refused == {"GET", "PUT"} and open_store(bucket.url("lora")).list("pytorch_lora_weights")


@pytest.mark.parametrize(
    ("answers", "code"), [(["drop"], Exit.FAILED), ([403], Exit.BAD_INPUT), ([None, 403], Exit.BAD_INPUT)]
)
def test_a_wrong_endpoint_or_a_refusal_is_not_retried(bucket, tmp_path, answers, code):
    open_store(bucket.url()).write("photo.jpg", b"photo")
    left = iter(answers)
    bucket.proxy.fault = lambda request: next(left, None)  # a retry would succeed
    with pytest.raises(Failure) as raised:
        local_copy(bucket.url(), tmp_path)
    assert raised.value.exit_code == code


def test_a_long_outage_is_an_error(bucket, toy_job):
    output = Output(toy_job(output_dir=bucket.url(), upload_timeout=0.05))
    bucket.proxy.fault = lambda request: 503
    with pytest.raises(retry.GaveUp, match="--upload_timeout"):
        output.retrieve("metrics.jsonl")
