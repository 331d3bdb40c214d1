"""The doctor's workers: `python -m trainer.commands.doctor.worker TASK ARGUMENTS`."""

import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

from ...base.errors import Failure, Stopped
from ...cluster.heartbeat import serve
from ...cluster.signals import StopFlag
from .findings import Finding, leave

TOLERANCE = 0.01
"""Of the size of the update. Another order of summing moves it by far less, and a lost step or shard by far more."""


def probe(stop: StopFlag, folder: str) -> None:
    from .stack import check_stack

    leave(check_stack(nodes=int(os.environ["CROSS_SIZE"])), Path(folder), int(os.environ["RANK"]))


def probe_and_prepare(stop: StopFlag, folder: str) -> None:
    """Also write the model and the photos for a rehearsal, while torch is imported."""
    probe(stop, folder)
    if os.environ["LOCAL_RANK"] == "0":
        from ...families import demo_family, miniature
        from ..demo.pictures import draw_subject

        miniature.build(miniature.modules()[demo_family()].KINDS[0], Path(folder, "model"))
        draw_subject(Path(folder, "photos"), side=48)


def interrupt(stop: StopFlag, job_file: str) -> None:
    """Train until a few steps are done, and then stop as for a signal that reached rank 0 alone."""
    from ...job import Job
    from ...state.output import METRICS, output_folder
    from ...train.run import train

    job = Job.model_validate_json(Path(job_file).read_bytes())
    metrics = output_folder(job) / METRICS

    class AfterTwoSteps:
        def is_set(self) -> bool:
            is_due = os.environ["RANK"] == "0" and metrics.exists() and metrics.read_bytes().count(b"\n") >= 2
            return is_due or stop.is_set()

    try:
        train(job, AfterTwoSteps())
    except Stopped:
        return
    raise Failure("The rehearsal was told to stop, but trained on to its end.")


def compare(stop: StopFlag, folder: str, job_file: str, sharded_output: str) -> None:
    """Train the same job in one plain process, and measure how far the cluster's weights are from its."""
    if os.environ["RANK"] != "0":
        return
    os.environ.update(WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", LOCAL_SIZE="1", CROSS_SIZE="1", MASTER_ADDR="127.0.0.1")
    from ...job import Job
    from ...models.weights import BaseWeights
    from ...train.checkpoints import open_checkpoint
    from ...train.run import train

    job = Job.model_validate_json(Path(job_file).read_bytes())
    train(job, stop)
    base, plain, sharded = BaseWeights(job.model), *map(open_checkpoint, (job.settings.output_dir, sharded_output))
    update = error = 0.0
    for name, shape in plain.shapes().items():
        start, ours, theirs = (weights.read(name, 0, math.prod(shape)).double() for weights in (base, plain, sharded))
        update += (ours - start).square().sum().item()
        error += (theirs - ours).square().sum().item()
    share = math.sqrt(error / update) if update else math.inf
    text = f"stopped and resumed under ZeRO-3, it differs from one plain process by {share:.1e} of the update"
    fix = "Do not train here yet. Repeat this on fewer nodes to find the faulty node or link."
    finding = Finding("ok", "training", text) if share < TOLERANCE else Finding("problem", "training", text, fix)
    leave([finding], Path(folder), rank=0)


TASKS: dict[str, Callable[..., None]] = {task.__name__: task for task in (probe, probe_and_prepare, interrupt, compare)}


def work(stop: StopFlag) -> None:
    from ...base.console import setup_logging

    setup_logging(int(os.environ["RANK"]))
    task, *arguments = sys.argv[1:]
    TASKS[task](stop, *arguments)


if __name__ == "__main__":
    serve(work)
