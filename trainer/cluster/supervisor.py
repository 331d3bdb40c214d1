"""Starting this launcher's workers, and watching them until the last has ended."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from . import network
from .channel import AwakeClock, Channel
from .environment import PACKAGE, inherited, loosen_binding, render, worker_variables
from .fabric import MOUNT_SHARED_MEMORY, FabricWatch
from .gpus import visible_gpus
from .heartbeat import DESCRIPTOR
from .outcome import CONTINUE, Ended, Kind, Outcome, cause_among
from .rendezvous import Rendezvous
from .signals import signals_held

log = logging.getLogger(__name__)

GRACE_SECONDS = 5
"""After a failure, for the other workers to notice, close their files and say what they saw."""

DEATHS = {
    signal.SIGKILL: "That is most often the kernel, when memory runs out: see `dmesg`. Give the job more memory, or "
    "offload less to the CPU.",
    signal.SIGBUS: f"That is most often a full /dev/shm. {MOUNT_SHARED_MEMORY}",
    signal.SIGILL: "A library was built for a newer CPU than this node's. Run `dreamfleet doctor`.",
}


def module_command(module: str, *arguments: str | Path) -> list[str]:
    """`-P`, because the current folder may well hold a `trainer` of the user's own."""
    return [sys.executable, "-P", "-m", f"{PACKAGE.name}.{module}", *map(str, arguments)]


def run_workers(
    rendezvous: Rendezvous, command: Sequence[str], folder: Path, revoked: Callable[[], bool] = lambda: False
) -> None:
    """Run `command` once for each of this launcher's ranks, and kill all once `revoked`. Collective."""
    alone_on_port = (
        rendezvous.placement.master_port if rendezvous.is_alone and rendezvous.placement.scheduler == "local" else 0
    )
    with _reserve(alone_on_port) as reserved:
        port = rendezvous.agree(note=reserved.getsockname()[1])
        placement = replace(rendezvous.placement, master_port=port)
        loosen_binding(placement)
        variables = worker_variables(placement, rendezvous.address, os.environ, rendezvous.settings.share_gpus)
        fabric = FabricWatch(placement, folder, os.environ)
        variables[placement.local_ranks[0]] |= fabric.variables
        render(placement, variables, folder)
        with contextlib.ExitStack() as stack:
            workers = []
            for values in variables.values():
                workers.append(Worker(command, inherited(os.environ) | values))
                stack.callback(workers[-1].kill)
            outcome = _watch(rendezvous, workers, fabric, revoked)
    if outcome.kind is not Kind.FINISHED:
        raise Ended(outcome)


def _reserve(port: int) -> socket.socket:
    """The port for torch's store, held while rank 0 is still importing. Any will do if that one is taken."""
    try:
        return network.bind(port)
    except OSError:
        return network.bind(0)


def _watch(
    rendezvous: Rendezvous, workers: list["Worker"], fabric: FabricWatch, revoked: Callable[[], bool]
) -> Outcome:
    outcomes: list[Outcome] = []
    since_failure: AwakeClock | None = None
    told = False
    while workers:
        rendezvous.poll()
        fabric.poll()
        for worker in list(workers):
            if outcome := worker.poll(rendezvous.settings.peer_timeout):
                outcomes.append(outcome)
                workers.remove(worker)
        if revoked():
            return Outcome(Kind.BAD_INPUT, "Another job has taken over the output. Give each job its own --output_dir.")
        if rendezvous.stop.at_once:
            return Outcome(Kind.INTERRUPTED, f"Quit at once, without saving. {CONTINUE}")
        if rendezvous.stop.is_set() and not told:
            told = True
            hint = " Press Ctrl-C again to quit at once." if rendezvous.stop.interrupts and os.isatty(0) else ""
            log.info("Got %s. Stopping as soon as the work so far is saved.%s", rendezvous.stop.reason, hint)
            for worker in workers:
                worker.process.send_signal(signal.SIGTERM)
        if rendezvous.aborted or not all(outcome.is_orderly for outcome in outcomes):
            rendezvous.abort()
            since_failure = since_failure or AwakeClock()
            if since_failure.read() > GRACE_SECONDS and workers:
                return cause_among([*outcomes, Outcome(Kind.BYSTANDER)])
    return cause_among(outcomes)


class Worker:
    def __init__(self, command: Sequence[str], environ: dict[str, str], stdin: socket.socket | None = None) -> None:
        self.has_reported = False
        self.name = f"Rank {environ['RANK']}"
        self._has_peers = environ["WORLD_SIZE"] != "1"
        ours, theirs = socket.socketpair()
        # In a session of its own, it hears of Ctrl-C only from us, and its children can be ended with it.
        with theirs, signals_held():
            self.process = subprocess.Popen(
                command,
                env=environ | {DESCRIPTOR: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=stdin.fileno() if stdin else subprocess.DEVNULL,
                start_new_session=True,
            )
        self.channel = Channel(ours)
        self._cpu_seconds = 0.0
        self._killed = False

    def poll(self, timeout: float) -> Outcome | None:
        """How it ended, if it has."""
        code = self.process.poll()
        for message in self.channel.poll():
            self.has_reported = True
            self.kill()
            return Outcome.load(message["outcome"])
        if code is not None:
            self.kill()
            return self._death(code)
        if self.channel.silence.read() > 2 and self._is_computing():
            self.channel.silence.reset()  # a long native call can keep the heartbeat's thread from running
        if self.channel.silence.read() > timeout:
            self.kill()
            return Outcome(Kind.LOST, f"{self.name} has been frozen for {timeout:g} s. {CONTINUE}")
        return None

    def kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver or on a dead file server
            self.process.wait(1)
        self.channel.close()

    def _is_computing(self) -> bool:
        before = self._cpu_seconds
        with contextlib.suppress(psutil.Error):
            self._cpu_seconds = sum(psutil.Process(self.process.pid).cpu_times()[:2])
        return self._cpu_seconds > before

    def _death(self, code: int) -> Outcome:
        if code >= 0:
            return Outcome(Kind.FAILED, f"{self.name} exited with code {code} and no report. Its own output is above.")
        if code == -signal.SIGABRT and self._has_peers and visible_gpus():
            cause = "as NCCL's watchdog does when a collective times out or fails. Its own output is above"
            return Outcome(Kind.LOST, f"{self.name} was aborted, {cause}. {CONTINUE}")
        advice = next((text for number, text in DEATHS.items() if number == -code), "Its own output is above.")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return Outcome(Kind.FAILED, f"{self.name} was killed by {name}. {advice}")
