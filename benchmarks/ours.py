"""Our side of a benchmark, where it needs torch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch

from trainer import data
from trainer.base.console import setup_logging
from trainer.engine.kernels import choose_kernels
from trainer.engine.state import WEIGHT
from trainer.engine.world import World
from trainer.families.model import Family, family_for
from trainer.job import Job
from trainer.models.opening import Opener
from trainer.models.weights import DTYPES, BaseWeights
from trainer.train.batches import Batches
from trainer.train.checkpoints import Position
from trainer.train.loop import Loop
from trainer.train.memory import gpu_budget
from trainer.train.model import TrainingModel
from trainer.train.runtime import Runtime
from trainer.train.sampling import Sampler
from trainer.train.text import Prompts

from . import architectures
from .command import measured, planned, predicted
from .one_of_many import pretend


def write_model(
    kind: str, folder: Path, shrink: bool, denoiser: dict[str, Any] | None = None, sparse_encoders: bool = False
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    architectures.write(kind, folder, device, shrink=shrink, sparse_encoders=sparse_encoders, **denoiser or {})


def check_export(settings: dict[str, Any]) -> dict[str, Any]:
    """Stock diffusers loads the export, and what it loaded differs from the base."""
    base, output = settings["pretrained_model_name_or_path"], Path(settings["output_dir"])
    model = Opener(output).open(str(base))
    if "rank" in settings:
        encoders = dict.fromkeys(() if settings.get("train_text_encoder") else model.text_encoders)
        pipeline = diffusers.DiffusionPipeline.from_pretrained(base, torch_dtype=torch.bfloat16, **encoders)
        pipeline.load_lora_weights(output)
        changes = [weight for name, weight in pipeline.transformer.named_parameters() if "lora_B" in name][::16]
    else:
        name, before = model.denoiser, BaseWeights(model)
        pipeline = diffusers.DiffusionPipeline.from_pretrained(output, torch_dtype=DTYPES[model.dtype(name)])
        matrices = [(key, new) for key, new in getattr(pipeline, name).named_parameters() if new.ndim > 1]
        pairs = [(new, before.tensor(f"{name}.{key}")) for key, new in (matrices[0], matrices[-1])]
        # Against the base in bf16 too, or a run with no master weights would pass by merely rounding them.
        changes = [(new - old) * (new != old.bfloat16()) for new, old in pairs]
    if not (changes and all(change.isfinite().all() and change.any() for change in changes)):
        raise RuntimeError("the exported weights did not move")
    return {"export_loaded_by_stock_diffusers": True}


class _Unsaved:
    """In place of checkpoints and previews, which one rank of many cannot make, and of the reporter."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def step(self, step: int, row: dict[str, float]) -> None:
        self.rows.append(row)

    def timings(self) -> dict[str, float]:
        return {}

    def due(self, step: int) -> bool:
        return False

    def withdraw(self, since: int) -> list[int]:
        return []

    def save(self, *_: Any, **__: Any) -> None:
        pass

    sync = wait = trust = save


def _alone(job: Job, world: World) -> tuple[Job, Runtime]:
    """For the work that the other ranks would share."""
    return job.model_copy(update={"world_size": 1}), Runtime(replace(world, size=1), 1, threading.Event())


def encoded(job: Job, world: World) -> tuple[Family, Batches]:
    """This rank's batches, with their prompts and latents cached."""
    family, (own_part, runtime) = family_for(job.model, job.settings), _alone(job, world)
    prompts = Prompts(job, family, runtime, data.prompts(job.subjects, job.settings))
    batches = Batches(own_part, family, runtime, data.Dataset(job.subjects, job.settings, job.model.multiple), prompts)
    batches.encode(range(job.settings.max_train_steps))
    return family, batches


def steps(settings: dict[str, Any], ranks: int, profile: bool) -> dict[str, Any]:
    """`train`'s own planning, caches, engine and loop, without the checkpoint and the export at the end."""
    setup_logging(0)
    job, world = planned(settings, ranks), pretend(ranks)
    prediction = predicted(job, saves=False)
    own_part, runtime = _alone(job, world)
    choose_kernels(job.cache_dir, job.settings.allow_tf32)
    with gpu_budget(job, world.device):
        family, batches = encoded(job, world)
        engine = Runtime(world, 1, runtime.stop).load_engine(job, TrainingModel(job, family))

        watched = [shard.values[:4096] for shard in engine.shards() if shard.slot == WEIGHT]
        before, sink = [values.clone() for values in watched], _Unsaved()
        Loop(own_part, runtime, engine, batches, sink, sink, sink, Position(0, 0)).run()
        if sum(not torch.equal(*pair) for pair in zip(before, watched, strict=True)) < len(watched) / 2:
            raise RuntimeError("the weights did not move")
        if profile:
            with _profiled():
                engine.step(1, batches.at(0), dict.fromkeys(job.model.spec.networks, 0.0)).tolist()
    return measured(sink.rows) | prediction


def profile_pictures(settings: dict[str, Any]) -> None:
    """The kernels of a second batch of pictures, under a LoRA."""
    setup_logging(0)
    job, runtime = _alone(planned(settings, 1), pretend(1))
    choose_kernels(job.cache_dir, job.settings.allow_tf32)
    family, prompt = family_for(job.model, job.settings), job.subjects[0].prompt or ""
    prompts = Prompts(job, family, runtime, [prompt, ""])
    requests = [(prompt, seed) for seed in range(2 * job.settings.sample_batch_size)]
    with gpu_budget(job, runtime.world.device):
        rounds = Sampler(job, runtime, *runtime.load(job, family), prompts).rounds(requests)
        next(rounds)
        with _profiled():
            next(rounds)


@contextmanager
def _profiled() -> Iterator[None]:
    with torch.profiler.profile() as profiler:
        yield
    print(profiler.key_averages().table(sort_by="self_device_time_total", row_limit=60, max_name_column_width=90))
