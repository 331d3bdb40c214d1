import pytest

from tests.harness import train
from tests.models.stock import exported, opened
from tests.storage.buckets import bucket, s3_server
from trainer.base.errors import BadInput
from trainer.base.storage import open_store
from trainer.cli import main

__all__ = ["bucket", "s3_server"]


def test_a_fetched_model_is_planned_from_headers_and_downloaded_once(bucket, miniature, tmp_path):
    url, whole = bucket.url("models/flux"), []
    assert main(["fetch", str(miniature("flux")), url, "--work_dir", str(tmp_path / "work")]) == 0

    def note(request):
        if request.command == "GET" and request.path.endswith(".safetensors"):
            whole.append(request.headers.get("Range") != "bytes=0-1048575")

    bucket.proxy.fault = note
    assert opened(url, tmp_path, weights=False).defaults("lora") == opened(miniature("flux"), tmp_path).defaults("lora")
    assert whole == [False] * 4
    for _ in range(2):
        assert opened(url, tmp_path).fingerprint() == opened(miniature("flux"), tmp_path).fingerprint()
    assert whole[4:] == [True] * 4

    with pytest.raises(BadInput, match="There is nothing at"):
        opened(bucket.url("models/flu"), tmp_path)


def test_a_single_file_in_a_bucket(bucket, miniature, tmp_path):
    exported(miniature("sd"), {}, tmp_path / "out", export_single_file=True)
    open_store(bucket.url("")).upload("sd.safetensors", tmp_path / "out/model.safetensors")
    model = opened(bucket.url("sd.safetensors"), tmp_path, base_pipeline=miniature("sd"))
    assert model.fingerprint() == opened(miniature("sd"), tmp_path).fingerprint()


@pytest.mark.families
def test_exporting_from_a_bucket_to_a_bucket(bucket, settings, tmp_path):
    job = settings("flux", rank=4, lora_alpha=16, max_train_steps=1)
    output, store = train(**job), open_store(bucket.url(""))
    for file in (output / "checkpoint-1").iterdir():
        store.upload(f"run/checkpoint-1/{file.name}", file)
    assert main(["export", bucket.url("run/checkpoint-1"), bucket.url("lora"), "--work_dir", job["work_dir"]]) == 0
    expected = {f"lora/{file.name}": file.read_bytes() for file in output.glob("*.safetensors")}
    assert len(expected) == 2
    assert {key: store.read(key) for key in store.list("lora/")} == expected
