"""Real workers on real gloo ranks, forked from one process that has imported the stack, so a run takes a second."""

import contextlib
import json
import logging
import math
import multiprocessing
import os
import pickle
import secrets
import socket
import threading
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from trainer.cluster.placement import Placement
from trainer.config import Settings
from trainer.plan.prepare import prepare
from trainer.state.claim import claim

DEADLINE = 600

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def on_ranks(ranks, function, *arguments):
    """Call a module-level function on each rank, and return the results by rank or raise the first error."""
    placement = local_placement(ranks)
    pipes, processes = {}, []
    for rank in range(ranks):
        receiver, sender = _context.Pipe(duplex=False)
        environment = os.environ | placement.variables(rank)
        processes.append(_context.Process(target=_rank, args=(sender, environment, function, arguments)))
        processes[-1].start()
        sender.close()
        pipes[receiver] = rank
    results = {}
    try:
        while pipes:
            ready = wait(list(pipes), DEADLINE)
            assert ready, f"ranks {sorted(pipes.values())} hang"
            for receiver in ready:
                results[pipes.pop(receiver)], error = pickle.loads(receiver.recv_bytes())
                if error and getattr(error, "exit_code", None) != 75:  # ranks that stop do so together
                    raise error
        if error:
            raise error
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(ranks)]


def _rank(sender, environment, function, arguments):
    from trainer.base.console import setup_logging

    os.environ.clear()
    os.environ.update(environment)
    setup_logging(int(environment["RANK"]))
    try:
        outcome = function(*arguments), None
    except BaseException as error:
        error.add_note(traceback.format_exc())
        outcome = None, error
    sender.send_bytes(pickle.dumps(outcome))
    threading.Event().wait()  # until killed: leaving now would break the others' collectives


def local_placement(ranks):
    """On a port below the range that the kernel hands out, where no outgoing connection can take it meanwhile."""
    while True:
        port = 10_000 + secrets.randbelow(10_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return Placement("single machine", ("localhost",), (ranks,), 0, "127.0.0.1", port)


def job_for(ranks=1, layout=None, **settings):
    """`layout` overrules the planner, to reach what it would choose only on a GPU."""
    job = prepare(Settings(**settings), local_placement(ranks))
    return job.model_copy(update={"layout": job.layout.model_copy(update=layout or {})})


def train(ranks=1, stop_at=None, before=None, **settings):
    """Run a job as the launcher would, and return its output folder.

    With `stop_at`, the last rank alone is told to stop during that step. `before` is a module-level function that each
    rank calls first, to plant a fault.
    """
    job = job_for(ranks, **settings)
    try:
        with claim(job, leader=True, stop=threading.Event()) as held:
            if not held.finished:
                on_ranks(ranks, _work, job, stop_at, before)
    except Exception as error:
        if stop_at is None or getattr(error, "exit_code", None) != 75:
            raise
    return Path(job.settings.output_dir)


def _work(job, stop_at, before):
    import tests.families.kinds  # noqa: F401  # it shrinks the references of a pipeline that has no argument for that
    from trainer.engine.base import Engine
    from trainer.train.run import train

    stop, take_step = threading.Event(), Engine.step

    def step_and_perhaps_stop(engine, step, *arguments):
        if step == stop_at and engine.world.rank == job.world_size - 1:
            stop.set()
        return take_step(engine, step, *arguments)

    Engine.step = step_and_perhaps_stop
    if before:
        before()
    train(job, stop)


def master_weights(output, slot="weight"):
    """One slot of the newest checkpoint, by parameter."""
    from trainer.train.checkpoints import open_checkpoint

    newest = max(Path(output).glob("checkpoint-*"), key=lambda folder: int(folder.name.rpartition("-")[2]))
    checkpoint = open_checkpoint(str(newest))
    shapes = checkpoint.shapes(slot)
    return {name: checkpoint.read(name, 0, math.prod(shape), slot).view(shape) for name, shape in shapes.items()}


def metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def log_to(file):
    """For `before`, since pytest does not capture what a rank logs."""
    logging.getLogger("trainer").addHandler(logging.FileHandler(file))


def interpret_triton():
    """In a rank that was started with TRITON_INTERPRET, whose parent had imported Triton before that was set."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    tl.sum, tl.sigmoid = InterpretedFunction(tl.sum.fn), InterpretedFunction(tl.sigmoid.fn)
    tl.standard._pick_sum_dtype = tl.standard._pick_sum_dtype.fn
