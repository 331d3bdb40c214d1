"""One rank of a job: `python -m trainer.worker JOB_FILE`. With no file it serves a batch, whose socket is its stdin."""

import gc
import logging
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from .base.errors import Stopped
from .cluster.channel import Channel
from .cluster.heartbeat import serve
from .cluster.signals import StopFlag


def work(stop: StopFlag) -> None:
    import psutil

    from .base.console import reassuring, setup_logging
    from .job import Job

    setup_logging(int(os.environ["RANK"]))
    files = sys.argv[1:] or _orders(stop)
    jobs = (Job.model_validate_json(Path(file).read_bytes()) for file in files)

    gc.disable()  # collecting would find nothing, and take a fifth of the time
    with reassuring("Importing torch and diffusers"):
        from .train.run import train, train_each
    gc.freeze()
    gc.enable()

    if sys.argv[1:]:
        train(next(jobs), stop, launched=psutil.Process(os.getppid()).create_time())
    else:
        train_each(jobs, stop)


def _orders(stop: StopFlag) -> Iterator[str]:
    """Job files. To ask for the next is to say that the last is done."""
    launcher = Channel(socket.socket(fileno=os.dup(0)))
    while True:
        launcher.send("idle")
        while not (orders := launcher.poll()):
            if stop.wait(0.01):
                raise Stopped("Stopped before the run began.")
        (order,) = orders
        for handler in logging.getLogger().handlers:  # a node's workers share one log
            handler.setFormatter(logging.Formatter("%(run)s: %(message)s", defaults={"run": order["name"]}))
        yield order["file"]


if __name__ == "__main__":
    serve(work)
