"""--kernel_cache, with torch's real compiler. Every worker is a new process with an empty scratch folder."""

import json
import logging
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.harness import job_for, metrics, train
from trainer.base.errors import BadInput
from trainer.base.storage.folder import FolderStore
from trainer.engine.world import World
from trainer.train import kernel_cache, run
from trainer.train.kernel_cache import FIRST_STEPS, KernelCache, recipe

CPU = torch.device("cpu")


def count_into(file):
    """Inductor calls torch's own kernels here, so that no C++ compiler runs. Its caches work as ever."""
    torch._inductor.config.fallback_by_default = True
    export, warnings = run._export, []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    kernel_cache.log.addHandler(handler)

    def counting_export(*arguments):
        counters = torch._dynamo.utils.counters["inductor"]
        counts = {"hits": counters["fxgraph_cache_hit"], "misses": counters["fxgraph_cache_miss"]}
        Path(file).write_text(json.dumps(counts | {"warnings": warnings}))
        return export(*arguments)

    run._export = counting_export


@pytest.mark.families
def test_a_new_pod_compiles_nothing_unless_the_entry_is_damaged(settings, tmp_path):
    cache, counts = tmp_path / "kernels", tmp_path / "counts.json"

    def pod(name):
        chosen = settings(name=name, rank=4, compile="on", kernel_cache=str(cache))
        output = train(**chosen, before=partial(count_into, counts))
        return json.loads(counts.read_text()), [row["loss"] for row in metrics(output)]

    first, losses = pod("first")
    (entry,) = cache.glob("*/*")
    assert first["misses"] >= 4  # two kinds of block, forward and backward
    assert first["hits"] == 0

    assert pod("second") == ({"hits": first["misses"], "misses": 0, "warnings": []}, losses)
    assert list(cache.glob("*/*")) == [entry]

    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    warning = f"{entry} is damaged, so its kernels are compiled anew. You can delete it."
    assert pod("third") == (first | {"warnings": [warning]}, losses)
    assert pod("fourth")[0]["misses"] == 0


@pytest.fixture
def job(settings, tmp_path):
    return job_for(**settings(rank=4, kernel_cache=str(tmp_path / "kernels")))


@pytest.fixture
def compile_graph():
    """Records an artifact as the compiler would, in torch's real registry."""
    from torch._inductor.codecache import InductorCacheArtifact
    from torch.compiler._cache import CacheArtifactManager

    with CacheArtifactManager.with_fresh_cache():
        yield lambda name: CacheArtifactManager.record_artifact(InductorCacheArtifact.type(), name, name.encode())


def loaded(job, rank=0):
    cache = KernelCache(job, World(rank, 2, 0, CPU, control=None, background=None))
    cache.load()
    return cache


def entries(job):
    return sorted(Path(job.settings.kernel_cache).glob("*/*"))


def test_it_is_stored_beside_the_steps_and_again_only_for_new_kernels(job, compile_graph, monkeypatch):
    written, write, cache = threading.Event(), FolderStore.write, loaded(job)
    monkeypatch.setattr(FolderStore, "write", lambda *arguments: (write(*arguments), written.set()))
    for step in range(FIRST_STEPS):
        compile_graph(f"shape {step}")
        cache.count_step()
    assert written.wait(60)
    cache.finish()
    assert len(entries(job)) == 1
    compile_graph("another bucket")
    loaded(job).finish()
    assert len(entries(job)) == 2


def store_only_early():
    from torch._inductor.codecache import InductorCacheArtifact
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.record_artifact(InductorCacheArtifact.type(), "square", b"square")
    KernelCache.finish = lambda cache: cache._early and cache._early.result()


@pytest.mark.families
@pytest.mark.parametrize("steps", [FIRST_STEPS - 1, FIRST_STEPS])
def test_the_loop_tells_it_of_each_step(settings, tmp_path, steps):
    train(**settings(rank=4, max_train_steps=steps, kernel_cache=str(tmp_path / "kernels")), before=store_only_early)
    assert len(list(tmp_path.glob("kernels/*/*"))) == (steps == FIRST_STEPS)


def test_other_ranks_and_the_later_of_two_like_jobs_store_nothing(job, compile_graph):
    compile_graph("square")
    other = loaded(job, rank=1)
    for _ in range(FIRST_STEPS):
        other.count_step()
    other.finish()
    assert not entries(job)
    later = loaded(job)
    FolderStore(Path(job.settings.kernel_cache)).write(f"{recipe(job, CPU)}/theirs.kernels", b"")
    later.finish()
    assert [entry.name for entry in entries(job)] == ["theirs.kernels"]


@pytest.mark.parametrize("fault", ["a file", "silent"])
def test_a_useless_location_costs_two_warnings(job, compile_graph, fault, monkeypatch, caplog):
    over = threading.Event()
    if fault == "a file":
        Path(job.settings.kernel_cache).touch()
    else:
        monkeypatch.setattr(kernel_cache, "TIMEOUT", 0.01)
        monkeypatch.setattr(FolderStore, "list", lambda *_: over.wait() and 1 / 0)
    compile_graph("square")
    loaded(job).finish()
    over.set()
    assert [message.partition(" --")[0] for message in caplog.messages] == ["Could not read", "Could not write to"]


def test_subjects_share_a_recipe_and_other_arithmetic_does_not(job, settings, monkeypatch):
    def changed(**changes):
        return recipe(job.model_copy(update={"settings": job.settings.replace(**changes)}), CPU)

    same = recipe(job, CPU)
    assert same == changed(instance_prompt="a zwx cat", seed=3, output_dir="o", pretrained_model_name_or_path="moved")
    others = [changed(rank=8), changed(resolution=96), changed(mixed_precision="fp16"), changed(train_batch_size=2)]
    others.append(recipe(job.model_copy(update={"layout": job.layout.model_copy(update={"recompute": 1.0})}), CPU))
    monkeypatch.setattr(kernel_cache, "version", lambda _: "0")
    assert len({same, *others, recipe(job, CPU)}) == 7


@pytest.mark.parametrize("location", ["gs://bucket/kernels", "s3://key:secret@bucket", "s3:/bucket"])
def test_what_is_no_location_is_refused(settings, location):
    with pytest.raises(BadInput, match="s3://BUCKET/PATH") as refusal:
        job_for(**settings(kernel_cache=location))
    assert "secret" not in str(refusal.value)
