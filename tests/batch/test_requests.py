"""What a large batch asks of its bucket, as a proxy counts it."""

import random
from types import SimpleNamespace

import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends

from tests.batch.test_batch import LORA, batch
from trainer.base.storage import listed, open_store
from trainer.base.storage.many import open_many_to_read
from trainer.cluster.outcome import Kind, Outcome
from trainer.cluster.signals import StopFlag
from trainer.commands.batch import backlog, survey
from trainer.commands.batch.slot import Slot
from trainer.commands.batch.source import RunSource
from trainer.report.standing import read_standing
from trainer.state import lease, request
from trainer.state.record import RECORD, Record
from trainer.state.refusal import store_refusal


@pytest.fixture
def requests(bucket):
    seen = []
    bucket.proxy.fault = lambda request: seen.append(request.path)
    return seen


def put(bucket, prefix, files):
    for name, content in files.items():
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(bucket.name, f"{prefix}/{name}", content)


@pytest.mark.families
def test_a_claim_costs_the_same_in_any_batch(runs_file, bucket, requests, monkeypatch):
    monkeypatch.setattr(backlog, "random", random.Random(0))
    monkeypatch.setattr(lease, "SECONDS", 3600)  # so that no renewal is counted
    idle_worker = SimpleNamespace(do=lambda *_: Outcome(Kind.FINISHED))

    def first_claim(size, finished=0):
        outputs = [{"output_dir": bucket.url(f"{size}-{finished}/{number}")} for number in range(size)]
        source = RunSource(runs_file(*outputs), {})
        for number, run in enumerate(source.read()[:finished]):
            files = {RECORD: Record(run="run", state="finished").encode(), LORA: b""}
            put(bucket, f"{size}-{finished}/{number}", files)
            request.note_request(open_store(run.output_dir), run.settings)
        requests.clear()
        runs = backlog.Backlog(source, StopFlag(), wait=0, retry_failed=False)
        while not runs._ready:
            runs._consider(runs._waiting.popleft())
        Slot(runs, idle_worker)._attempt(runs.take())
        assert not any(runs.ended.values())
        return len(requests)

    alone = first_claim(1)
    assert first_claim(1000) == alone
    each_passed = first_claim(2, finished=1) - alone
    assert 0 < each_passed <= 4 and first_claim(200, finished=100) < alone + 2 * backlog.PASSED_IN_A_ROW * each_passed


@pytest.mark.families
def test_status_reads_two_files_of_a_finished_run_and_misses_nothing(runs_file, workers, bucket, requests, monkeypatch):
    assert batch(runs_file(output_dir=bucket.url("out/0"), max_train_steps=1))[0] == 0
    first = open_store(bucket.url("out/0"))
    files = {name: first.read(name) for name in first.list()}
    for number in (1, 2, 10):
        put(bucket, f"out/{number}", files)
    file = runs_file(*({"output_dir": bucket.url(f"out/{number}")} for number in range(100)))
    requests.clear()
    assert survey.status(file, None)["counts"] == {"finished": 4, "waiting": 96}
    assert len(requests) == 1 + 4 * 2

    put(bucket, "out/1", {"checkpoint-1/manifest.json": files["checkpoint-1/manifest.json"].replace(b"seed", b"deed")})
    store_refusal(bucket.url("out/2"), "Not so.")
    outputs = [bucket.url(f"out/{number}") for number in (0, 1, 2, 10)]
    expected = [read_standing(open_store(output)) for output in outputs]
    assert [bool(run["damaged"]) for run in expected] == [False, True, False, False] and expected[2]["refusal"]
    for listed_keys in (40, len(files) // 2):  # the second listing ends within the outputs
        monkeypatch.setattr(listed, "KEYS_EACH", listed_keys)
        assert list(map(read_standing, open_many_to_read(outputs).values())) == expected

    bucket.proxy.fault = lambda request: 403 if "prefix=out%2F&" in request.path else None
    assert [type(store) for store in open_many_to_read(outputs).values()] == [type(first)] * 4

    put(bucket, "late", {RECORD: Record(run="run", state="running").encode()})
    (late,) = open_many_to_read([bucket.url("late")]).values()
    put(bucket, "late", files)
    assert read_standing(late) == expected[0]
