"""A run, in order: prompts, weights, class images, checkpoint, latents, training, export, pictures."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import torch

from .. import data
from ..base.console import reassuring
from ..base.errors import Stopped
from ..base.stopwatch import Stopwatch, breakdown
from ..base.threads import Flag
from ..engine.base import Engine
from ..engine.kernels import choose_kernels
from ..engine.state import EMA, WEIGHT
from ..engine.world import World
from ..families.model import family_for
from ..job import Job
from ..models.pushing import push
from ..plan.previews import PROBES, preview_prompts
from ..plan.summary import headline
from ..report.reporter import Reporter
from ..report.usage import trigger_phrases
from ..state.output import Output
from ..state.pulse import pulsing
from . import export
from .batches import Batches
from .checkpoints import Checkpoints
from .class_images import with_class_images
from .held_out import HeldOut
from .kernel_cache import KernelCache
from .loop import Loop
from .lora import StartingWeights
from .memory import gpu_budget
from .model import TrainingModel
from .pictures import draw_pictures
from .previews import Previews
from .runtime import Runtime
from .sampling import Sampler
from .text import Prompts
from .twin import TwinSampler

log = logging.getLogger(__name__)


def train(job: Job, stop: Flag, launched: float | None = None) -> None:
    """Be a worker that has one run to do. `launched` is when the user's command began, as `time.time` counts."""
    stopwatch = Stopwatch(time.time() - launched if launched else 0)
    runtime = Runtime(World.join(), job.nodes, stop)
    run(job, runtime, stopwatch)
    runtime.world.leave()


def train_each(jobs: Iterable[Job], stop: Flag) -> None:
    """Be a worker of a batch, alone on its GPU."""
    runtime = Runtime(World.join(), 1, stop, serves_many=True)
    for job in jobs:
        run(job, runtime)
        if runtime.world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()


def run(job: Job, runtime: Runtime, stopwatch: Stopwatch | None = None) -> None:
    """Returns when the export is safely stored."""
    stopwatch = stopwatch or Stopwatch()
    runtime.begin_run(job)
    choose_kernels(job.cache_dir, job.settings.allow_tf32)
    gpus = job.world_size if runtime.world.device.type == "cuda" else 0
    with (
        gpu_budget(job, runtime.world.device),
        closing(Output(job)) as output,
        pulsing(output, gpus) if runtime.world.is_leader else nullcontext(),
    ):
        _run(job, runtime, output, stopwatch)
    log.info("Took %s", breakdown(stopwatch.read()))


def _run(job: Job, runtime: Runtime, output: Output, stopwatch: Stopwatch) -> None:
    settings, world = job.settings, runtime.world
    family = family_for(job.model, settings)
    drawn = [*preview_prompts(job), *settings.export_prompt, ""]
    log.info("%s", headline(job))
    kernels = KernelCache(job, world)
    kernels.load()
    with reassuring("Loading the model"):
        prompts = Prompts(job, family, runtime, [*data.prompts(job.subjects, settings), *drawn])
        runtime.check_stop()
        networks, engine = runtime.load(job, family)
    sampler = Sampler(job, runtime, networks, engine, prompts)
    with stopwatch.aside("class images"):
        subjects = with_class_images(job, runtime, sampler)
    if job.model.lora:  # only now, so that it has no part in the class images
        engine.load_trained(StartingWeights(job, engine.shapes(), with_lora=True))

    runtime.check_stop()
    checkpoints = Checkpoints(job, output, world)
    position = checkpoints.restore(engine)
    batches = Batches(job, family, runtime, data.Dataset(subjects, settings, job.model.multiple), prompts)
    steps_left = range(settings.max_train_steps - position.step)
    with stopwatch.aside("latents"):
        batches.encode(position.samples + step * job.global_batch_size for step in steps_left)

    with _reporting(job, world, output, position.step) as reporter:
        fixed_noise_loss = partial(_fixed_noise_loss, networks, batches, world)
        held_out = HeldOut(job, networks, batches, world)
        on_twin = settings.preview_model_name_or_path
        painter = TwinSampler(job, runtime, networks, engine, prompts) if on_twin else sampler
        previews = Previews(job, world, painter, fixed_noise_loss, held_out, reporter, checkpoints)
        loop = Loop(job, runtime, engine, batches, checkpoints, previews, reporter, position, stopwatch)
        loop.run(after_step=kernels.count_step)
        kernels.finish()
        exported = _export(job, world, engine, output, checkpoints)
        if settings.export_prompt:
            with stopwatch.aside("pictures"), engine.as_exported():
                draw_pictures(job, world, sampler, output)
        if reporter:
            reporter.finish(exported)
            push(settings, output.folder, exported)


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


def _fixed_noise_loss(networks: TrainingModel, batches: Batches, world: World) -> float:
    """The loss on the same photos and noise every time: unlike the training loss, it can be compared between steps."""
    return sum(world.gather(networks.total_error(batches.probes(PROBES)))) / PROBES


def _export(job: Job, world: World, engine: Engine, output: Output, checkpoints: Checkpoints) -> list[str]:
    """It appears only after the last checkpoint, without which a next attempt would take it for another's model."""
    if job.settings.method == "full" or world.size > 1:  # the disk may not hold both, and ranks must wait together
        checkpoints.wait()
        return _write_export(job, world, engine, output, lambda: None)
    try:
        return _write_export(job, world, engine, output, before_showing=checkpoints.wait)
    except Exception:
        checkpoints.wait()  # an export that fails must not cost the run its last steps
        raise


def _write_export(
    job: Job, world: World, engine: Engine, output: Output, before_showing: Callable[[], None]
) -> list[str]:
    """Rank 0 writes one tensor after another, as all ranks bring each to it."""
    shapes, gather = engine.shapes(), engine.gatherer(EMA if job.settings.use_ema else WEIGHT)
    if not world.is_leader:
        for name in shapes:
            gather(name)
        return []
    log.info("Exporting to %s", job.settings.output_dir)
    triggers = trigger_phrases(job)
    exported = export.write(job.settings, job.model, shapes, gather, output.folder, triggers, before_showing)
    output.publish(*exported)
    return exported
