"""What folders and buckets both promise, and what a bucket does when it misbehaves."""

import itertools
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.retries.standard import ExponentialBackoff

from trainer.base.errors import BadInput, Exit, Failure
from trainer.base.storage import local_copy, open_store, s3
from trainer.base.storage.store import Unreachable
from trainer.state.output import Output

from .buckets import flaky

SMALLEST_PART = 5 << 20


@pytest.fixture
def large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART", SMALLEST_PART)
    (tmp_path / "large").write_bytes(random.Random(0).randbytes(2 * SMALLEST_PART + 17))
    return tmp_path / "large"


def test_files_are_written_listed_read_in_part_and_deleted(store):
    for key in ("a/b/c.txt", "a-b", "ab", "süß + 100%/#1?.txt"):
        store.write(key, b"0123456789")

    assert sorted(store.list("a")) == ["a-b", "a/b/c.txt", "ab"]
    assert [(key, entry.size) for key, entry in store.list("süß").items()] == [("süß + 100%/#1?.txt", 10)]
    assert [store.read("ab", *extent) for extent in ((2, 5), (7,), (8, 99), (50, 60))] == [b"234", b"789", b"89", b""]
    store.delete(["a/b/c.txt", "never/there"])
    assert store.list("a/") == {}
    with pytest.raises(FileNotFoundError):
        store.read("a/b/c.txt")


def test_a_swap_needs_the_expected_content(store):
    assert store.swap("key", None, b"first")
    assert not store.swap("key", None, b"second")
    assert not store.swap("key", b"other", b"second")
    assert store.swap("key", b"first", b"third")
    assert store.read("key") == b"third"


def test_a_swap_in_a_bucket_loses_to_a_write_just_before_its_own(bucket):
    store = open_store(bucket.url())
    store.write("key", b"first")

    def interfere(request):
        if request.command == "PUT":
            bucket.client.put_object(Bucket=bucket.name, Key="output/key", Body=b"theirs")

    bucket.proxy.fault = interfere
    assert not store.swap("key", b"first", b"ours")
    assert store.read("key") == b"theirs"


def test_of_racing_swaps_in_a_folder_one_wins(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(lambda n: open_store(tmp_path).swap("key", None, bytes(n)), range(32))) == 1


@pytest.mark.parametrize("answer", [412, 501])
def test_a_swap_works_on_a_service_without_conditional_writes(bucket, answer):
    bucket.proxy.fault = lambda request: answer if "If-None-Match" in request.headers else None
    store = open_store(bucket.url())
    assert store.swap("key", None, b"first")
    assert not store.swap("key", None, b"second")


def test_transfers_survive_dropped_delayed_and_refused_requests(bucket, large_file, tmp_path, monkeypatch):
    monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda *_: 0)
    bucket.proxy.fault = flaky(random.Random(0), 0.7)
    store = open_store(bucket.url())

    store.upload("large", large_file)
    store.download("large", tmp_path / "back")
    for count in range(12):
        assert store.swap("count", b"%d" % (count - 1) if count else None, b"%d" % count)

    assert (tmp_path / "back").read_bytes() == large_file.read_bytes()
    assert bucket.proxy.multipart_keys == {"output/large"}
    assert (bucket.keys(), bucket.open_uploads()) == (["output/count", "output/large"], [])


def test_an_answer_that_breaks_off_is_asked_for_again_even_if_it_is_an_error(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda *_: 0)
    store, faults = open_store(bucket.url()), itertools.cycle(["cut answer", None])
    store.write("empty", b"")
    bucket.proxy.fault = lambda request: next(faults)

    store.download("empty", tmp_path / "empty")  # asked for by range, which an empty object refuses

    assert (tmp_path / "empty").read_bytes() == store.read("empty", 5, 9) == b""
    assert list(store.list()) == ["empty"]
    with pytest.raises(BadInput, match="does not exist"):
        open_store("s3://absent").read("file")


def test_an_abandoned_multipart_upload_is_swept(bucket, large_file, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    store = open_store(bucket.url())
    bucket.proxy.fault = lambda request: (
        "drop" if "partNumber=2" in request.path or request.command == "DELETE" else None
    )
    with pytest.raises(Failure):
        store.upload("deep/large", large_file)
    assert bucket.open_uploads() == ["output/deep/large"]

    bucket.proxy.fault = lambda request: None
    store.sweep()

    assert (bucket.keys(), bucket.open_uploads()) == ([], [])


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [(403, Exit.BAD_INPUT, "denied"), (503, Exit.FAILED, "503"), ("drop", Exit.FAILED, "Cannot reach")],
)
def test_a_failing_bucket_never_passes_for_an_empty_one(bucket, monkeypatch, tmp_path, fault, code, words):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.proxy.fault = lambda request: fault
    store = open_store(bucket.url())
    for use in (store.list, lambda: store.read("key"), lambda: store.download("key", tmp_path / "key")):
        with pytest.raises(Failure, match=words) as raised:
            use()
        assert raised.value.exit_code == code


def test_a_bucket_that_hangs_counts_as_an_outage(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3, "READ_TIMEOUT", 0.05)
    over = threading.Event()
    bucket.proxy.fault = lambda request: over.wait() and "drop"
    with pytest.raises(Unreachable):
        open_store(bucket.url()).write("key", b"")
    over.set()


def test_a_missing_bucket_and_missing_credentials_are_bad_input(bucket, monkeypatch, tmp_path):
    with pytest.raises(BadInput, match="does not exist"):
        open_store("s3://no-such-bucket/run").list()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    with pytest.raises(BadInput, match="AWS_ACCESS_KEY_ID"):
        open_store(bucket.url()).list()


def test_a_password_in_the_endpoint_is_not_repeated(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(Failure) as raised:
            open_store("s3://bucket/run").list()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("location", ["gs://bucket/run", "s3://", "s3:///run", "s3:/bucket/run", "s3://a:b@bucket", ""])
def test_a_location_that_is_neither_is_refused(location):
    with pytest.raises(BadInput, match="s3://BUCKET"):
        open_store(location)


def test_a_mirror_follows_the_bucket_and_fetches_only_changes(bucket, tmp_path):
    store = open_store(bucket.url("photos"))
    for key in ("same.jpg", "edited.jpg", "deep/removed.jpg", "unwanted.bin"):
        store.write(key, b"old")
    open_store(bucket.url("photos-2")).write("neighbour.jpg", b"")
    local_copy(bucket.url("photos/"), tmp_path, lambda key: key.endswith(".jpg"))
    store.write("edited.jpg", b"new")
    store.delete(["deep/removed.jpg"])
    asked = []
    bucket.proxy.fault = lambda request: asked.append(request.path)

    folder = local_copy(bucket.url("photos"), tmp_path, lambda key: key.endswith(".jpg"))

    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {"same.jpg": b"old", "edited.jpg": b"new"}
    assert not any("same.jpg" in path for path in asked)


def test_a_key_cannot_leave_its_mirror(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(s3.S3Store, "list", lambda *_: {"../../outside.jpg": s3.Entry(1, "")})
    with pytest.raises(BadInput, match="cannot be the name of a file"):
        local_copy(bucket.url(), tmp_path)


def test_a_new_export_withdraws_the_old_one_and_ends_with_its_index(bucket, toy_job):
    output = Output(toy_job(output_dir=bucket.url()))
    for key in ("model_index.json", "unet/old-00001.safetensors", "unet/notes.txt"):
        output.store.write(key, b"old")
    exported = ["unet/new.safetensors", "model_index.json"]
    for key in exported:
        open_store(output.folder).write(key, b"new")
    changes = []
    bucket.proxy.fault = lambda request: changes.append((request.command, request.path.rpartition("/")[2]))

    output.publish(*exported)
    output.close()

    assert (changes[0], changes[-1]) == (("DELETE", "model_index.json"), ("PUT", "model_index.json"))
    assert sorted(output.store.list()) == ["model_index.json", "unet/new.safetensors", "unet/notes.txt"]
    assert not (output.folder / "unet/new.safetensors").exists()


def test_an_export_that_cannot_be_uploaded_is_an_error_and_stays_on_the_node(bucket, toy_job, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    output = Output(toy_job(output_dir=bucket.url(), upload_timeout=0.1))
    (output.folder / "lora.safetensors").write_bytes(b"weights")
    bucket.proxy.fault = lambda request: 503

    output.publish("lora.safetensors")
    with pytest.raises(Failure, match=f"intact in {output.folder}") as raised:
        output.close()

    assert raised.value.exit_code == Exit.FAILED
    assert (output.folder / "lora.safetensors").read_bytes() == b"weights"
