"""A worker can serve many runs."""

import gc
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from tests.harness import job_for, master_weights, on_ranks, train
from trainer.engine.base import Engine
from trainer.engine.graphs import Graphed
from trainer.engine.world import World
from trainer.models.weights import BaseWeights
from trainer.train.memory import gpu_budget
from trainer.train.run import run
from trainer.train.runtime import Runtime


def one_after_another(jobs):
    """How many elements of the base's denoiser each run reads."""
    runtime, read, counts = Runtime(World.join(), 1, threading.Event()), BaseWeights.read, Counter()

    def counted(weights, name, start, stop):
        counts[index] += (stop - start) * name.startswith("transformer.")
        return read(weights, name, start, stop)

    BaseWeights.read = counted
    for index, job in enumerate(jobs):  # noqa: B007
        run(job, runtime)
    return [counts[index] for index in range(len(jobs))]


OTHER = {"rank": 8, "lora_alpha": 2, "lora_layers": "to_v", "lora_dropout": 0.1, "instance_prompt": "a cat", "seed": 7}


@pytest.mark.families
@pytest.mark.parametrize(
    ("first", "second", "loads"),
    [
        ({}, OTHER, [1, 0]),
        ({"zero_stage": 2}, OTHER | {"zero_stage": 1}, [1, 0]),
        (
            {"fp8_matmul": True, "mixed_precision": "bf16"},
            OTHER | {"fp8_matmul": True, "mixed_precision": "bf16"},
            [1, 0],
        ),
        ({"fp8_base": True}, OTHER | {"fp8_base": True}, [1, 0]),
        ({}, {"mixed_precision": "bf16"}, [1, 1]),
        ({"zero_stage": 3}, {"zero_stage": 3}, [1, 1]),
    ],
    ids=["plain", "zero2", "fp8 products", "fp8 base", "another precision", "zero3"],
)
def test_two_loras_share_one_load_of_the_base_and_each_equals_its_own_run(settings, first, second, loads):
    recipes = [{"rank": 4} | first, {"rank": 4} | second]
    jobs = [job_for(**settings(name=f"shared-{index}", **recipe)) for index, recipe in enumerate(recipes)]
    (read,) = on_ranks(1, one_after_another, jobs)

    whole = sum(info.numel for info in jobs[0].model.tensors("transformer").values())
    assert read == [whole * count for count in loads]
    for index, (job, recipe) in enumerate(zip(jobs, recipes, strict=True)):
        alone = master_weights(train(**settings(name=f"alone-{index}", **recipe)))
        torch.testing.assert_close(master_weights(job.settings.output_dir), alone, rtol=0, atol=0)


def engines_left(jobs):
    runtime = Runtime(World.join(), 1, threading.Event())
    for job in jobs:
        run(job, runtime)
    runtime.begin_run(jobs[0])
    return sum(issubclass(type(each), Engine) for each in gc.get_objects())


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_a_run_that_has_ended_leaves_its_engine_to_be_freed(settings, zero_stage):
    jobs = [job_for(**settings(name=name, rank=4, max_train_steps=1, zero_stage=zero_stage)) for name in "ab"]
    assert on_ranks(1, engines_left, jobs) == [0]


def engines_built(jobs):
    runtime, build, built = Runtime(World.join(), 1, threading.Event(), serves_many=True), Engine.__init__, []
    Engine.__init__ = lambda engine, job, *others: built.append(job.settings.output_dir) or build(engine, job, *others)
    for job in jobs:
        run(job, runtime)
    return built


@pytest.mark.parametrize(
    "shared",
    [
        {"mixed_precision": "fp16", "use_ema": True, "gradient_accumulation_steps": 2},
        pytest.param({"use_8bit_adam": True, "train_text_encoder": True}, marks=pytest.mark.families),
        pytest.param({"optimizer": "adafactor"}, marks=pytest.mark.families),
        pytest.param({"optimizer": "prodigy", "learning_rate": 1.0}, marks=pytest.mark.families),
    ],
    ids=str,
)
def test_a_batch_keeps_the_engine_for_a_like_run_and_nothing_that_it_learnt(settings, shared):
    like = {"instance_prompt": "a cat", "seed": 7, "learning_rate": 0.01, "lr_warmup_steps": 2, "max_train_steps": 4}
    recipes = [{"rank": 4} | each | shared for each in ({}, like, {"guidance_scale": 3.0})]
    jobs = [job_for(**settings(name=f"shared-{index}", **recipe)) for index, recipe in enumerate(recipes)]
    assert on_ranks(1, engines_built, jobs) == [[jobs[0].settings.output_dir, jobs[2].settings.output_dir]]

    alone = train(**settings(name="alone", **recipes[1]))
    for slot in ("weight", "ema") if "use_ema" in shared else ("weight",):
        second = master_weights(jobs[1].settings.output_dir, slot)
        torch.testing.assert_close(second, master_weights(alone, slot), rtol=0, atol=0)


def graphs_alive_at_the_start_of(jobs):
    """Of those that the first run has used. A CPU records nothing, so each just calls its function."""
    runtime, used = Runtime(World.join(), 1, threading.Event(), serves_many=True), weakref.WeakSet()
    Graphed.__call__ = lambda graphed, *args, **kwargs: used.add(graphed) or graphed._function(*args, **kwargs)
    run(jobs[0], runtime)
    return [runtime.begin_run(job) or len(used) for job in jobs]


@pytest.mark.families
def test_the_graphs_of_steps_and_of_pictures_are_freed_together(settings):
    """Freeing one frees the cuBLAS workspace that the others were recorded with."""
    drawing = {"export_prompt": ("sks",), "export_num_images": 1, "dino_model": "none", "clip_model": "none"}
    jobs = [
        job_for(**settings(rank=rank, max_train_steps=1, **drawing), layout={"cuda_graph": True}) for rank in (4, 8)
    ]
    assert on_ranks(1, graphs_alive_at_the_start_of, jobs) == [[2, 0]]


def test_a_runs_gpu_memory_does_not_bind_the_next(settings, monkeypatch):
    shares = [1.0]
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: shares[-1])
    monkeypatch.setattr(torch.cuda.memory, "_set_allocator_settings", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", shares.append)
    job = job_for(**settings(rank=4))
    for each in (job.model_copy(update={"settings": job.settings.replace(gpu_memory=20)}), job):
        with gpu_budget(each, torch.device("cuda")):
            assert shares[-1] == pytest.approx((each.settings.gpu_memory or 80) / 80, abs=0.02)
