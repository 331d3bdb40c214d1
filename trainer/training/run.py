"""A worker's whole job, in order: prompts, weights, class images, checkpoint, latents, training, export."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch

from .. import export, photos
from ..checkpoints import Checkpoints
from ..engine.base import Engine
from ..engine.build import build_engine
from ..engine.kernels import choose_kernels
from ..engine.state import EMA, WEIGHT
from ..engine.world import World
from ..errors import Stopped
from ..families import family_for
from ..job import Job
from ..models.pushing import push
from ..planning.summary import headline
from ..reporting import Reporter
from ..reporting.console import duration
from ..storage import Output
from .batches import Batches
from .class_images import with_class_images
from .crew import Crew, Flag
from .loop import Loop
from .lora import StartingWeights
from .memory import gpu_budget
from .meter import diverged
from .previews import Previews, preview_prompts
from .sampling import Sampler
from .text import Prompts
from .trainee import LOSSES, Trainee

log = logging.getLogger(__name__)

PROBES = 16


def run(job: Job, stop: Flag) -> None:
    """Returns when the export is safely stored."""
    gc.freeze()  # or every full collection would walk the millions of objects that the imports made, for a second
    crew = Crew(World.join(), job.nodes, stop)
    choose_kernels(job.cache_dir, job.settings.allow_tf32)
    with gpu_budget(job, crew.world.device), closing(Output(job)) as output:
        _run(job, crew, output)
    crew.world.leave()


def _run(job: Job, crew: Crew, output: Output) -> None:
    settings, world = job.settings, crew.world
    family = family_for(job.model, settings)
    prompts = Prompts(job, family, crew, [*photos.prompts(job.subjects, settings), *preview_prompts(job), ""])

    crew.check_stop()
    trainee = Trainee(job, family)
    log.info("%s", headline(job))
    engine = load_engine(job, world, trainee)
    sampler = Sampler(job, crew, trainee, prompts)
    subjects = with_class_images(job, crew, sampler)
    if job.model.lora:  # only now, so that it has no part in the class images
        engine.load(StartingWeights(job, engine.shapes(), with_lora=True), frozen=False)

    crew.check_stop()
    checkpoints = Checkpoints(job, output, world)
    position = checkpoints.restore(engine)
    batches = Batches(job, family, crew, photos.Dataset(subjects, settings, job.model.multiple), prompts)
    steps_left = range(settings.max_train_steps - position.step)
    batches.encode(position.samples + step * job.global_batch_size for step in steps_left)

    with _reporting(job, world, output, position.step) as reporter:
        fixed_noise_loss = partial(_fixed_noise_loss, trainee, batches, world)
        previews = Previews(job, world, sampler, fixed_noise_loss, reporter, checkpoints)
        Loop(job, crew, engine, batches, checkpoints, previews, reporter, position).run()
        if not engine.scalars()["updates"]:
            raise diverged("at any step")
        exported = _export(job, world, engine, output)
        if reporter:
            reporter.finish(exported)
            push(settings, output.folder, exported)


def load_engine(job: Job, world: World, trainee: Trainee) -> Engine:
    began = time.monotonic()
    engine = build_engine(job, world, trainee.components, trainee.family.blocks, trainee.losses)
    engine.load(StartingWeights(job, engine.shapes(), with_lora=False))
    log.info("Loaded the base model in %s", duration(time.monotonic() - began))
    return engine


@contextmanager
def _reporting(job: Job, world: World, output: Output, step: int) -> Iterator[Reporter | None]:
    if not world.is_leader:
        yield None
        return
    device = torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU"
    reporter, state = Reporter(job, output, step, device=device), "failed"
    try:
        yield reporter
        state = "finished"
    except Stopped:
        state = "stopped"
        raise
    finally:
        reporter.close(state)


@torch.no_grad()
def _fixed_noise_loss(trainee: Trainee, batches: Batches, world: World) -> float:
    """The loss on the same photos and noise every time: unlike the training loss, it can be compared between steps."""
    trainee.set_training(False)
    total = sum(trainee.losses(probe)[LOSSES.index("instance_loss")].item() for probe in batches.probes(PROBES))
    trainee.set_training(True)
    return sum(world.gather(total)) / PROBES


def _export(job: Job, world: World, engine: Engine, output: Output) -> list[str]:
    """Rank 0 writes one tensor after another, as all ranks bring each to it."""
    shapes, gather = engine.shapes(), engine.gatherer(EMA if job.settings.use_ema else WEIGHT)
    if not world.is_leader:
        for name in shapes:
            gather(name)
        return []
    log.info("Exporting to %s", job.settings.output_dir)
    exported = export.write(job.settings, job.model, shapes, gather, output.folder)
    output.publish(*exported)
    return exported
