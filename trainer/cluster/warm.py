"""A worker that has one GPU to itself and does run after run. Whatever goes wrong ends it, and a new one follows."""

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from ..base.errors import Failure
from ..base.threads import Flag
from ..job import Job
from . import network
from .channel import Channel
from .environment import inherited, threads_per_worker, worker_variables
from .gpus import visible_gpus
from .outcome import CONTINUE, Kind, Outcome
from .placement import Placement
from .signals import StopFlag
from .supervisor import Worker, module_command

log = logging.getLogger(__name__)

ALONE = Placement("local", ("localhost",), (1,), 0, network.LOOPBACK, 0)
TICK_SECONDS = 0.02
STARTS = 3
"""So many in a row that come to nothing are the node's fault, and no run's."""


class WarmWorker:
    """Use it from one thread, with which the kernel ends the process."""

    def __init__(
        self, node: Placement, local_rank: int, peer_timeout: float, stop: StopFlag, variables: dict[str, str]
    ) -> None:
        threads = os.environ.get("OMP_NUM_THREADS") or str(threads_per_worker(node, os.environ))
        self._variables = variables | {"OMP_NUM_THREADS": threads} | _own_gpu(local_rank)
        self._peer_timeout, self._stop = peer_timeout, stop
        self._running: tuple[Worker, Channel] | None = None
        self._gpu_memory: float | None = None
        self.has_died = False
        """Whether the last one ended without saying why."""

    def make_ready(self, job: Job) -> bool:
        """False if told to stop meanwhile."""
        # A cap on memory lasts as long as the process.
        if self._running and (self._running[0].poll(self._peer_timeout) or job.settings.gpu_memory != self._gpu_memory):
            self.kill()
        self._gpu_memory, failures = job.settings.gpu_memory, 0
        while not self._running and not self._stop.is_set():
            outcome = self._start()
            if outcome.kind is not Kind.FINISHED and not self._stop.is_set():
                print(outcome.details, end="", file=sys.stderr, flush=True)
                if (failures := failures + 1) == STARTS:
                    raise Failure(f"A worker failed to start {STARTS} times in a row. {outcome.message}")
                log.warning("A worker failed to start. %s", outcome.message)
        return not self._stop.is_set()

    def do(self, job: Job, name: str, revoked: Flag) -> Outcome:
        assert self._running
        file = job.work_dir / "job-0.json"
        file.write_text(job.model_dump_json(), encoding="utf-8")
        self._running[1].send("run", file=str(file), name=name)
        return self._await_idle(lambda: revoked.is_set() or self._stop.at_once)

    def kill(self) -> None:
        if self._running:
            (worker, orders), self._running = self._running, None
            worker.kill()
            orders.close()

    def _start(self) -> Outcome:
        ours, theirs = socket.socketpair()
        with network.bind(0) as reserved, theirs:
            placement = replace(ALONE, master_port=reserved.getsockname()[1])
            variables = worker_variables(placement, network.LOOPBACK, os.environ)[0] | self._variables
            self._running = Worker(module_command("worker"), inherited(os.environ) | variables, theirs), Channel(ours)
            return self._await_idle(self._stop.is_set)

    def _await_idle(self, abandoned: Callable[[], bool]) -> Outcome:
        assert self._running
        (worker, orders), told = self._running, False
        while not abandoned():
            if orders.poll():
                return Outcome(Kind.FINISHED)
            if outcome := worker.poll(self._peer_timeout):
                self.has_died = not worker.has_reported
                self.kill()
                return outcome
            if self._stop.is_set() and not told:
                told = True
                worker.process.send_signal(signal.SIGTERM)
            time.sleep(TICK_SECONDS)
        self.kill()
        return Outcome(Kind.INTERRUPTED, f"Quit at once, without saving. {CONTINUE}")


def _own_gpu(local_rank: int) -> dict[str, str]:
    if not (count := len(visible_gpus())):
        return {}
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else list(map(str, range(count)))
    return {"CUDA_VISIBLE_DEVICES": names[local_rank % count].strip()}
