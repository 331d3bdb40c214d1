"""The real command line, as real processes, without the seconds that each would spend importing.

A launcher is forked from the harness's server, and forks its workers in place of starting new interpreters.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.harness import DEADLINE, local_placement


class Launcher:
    def __init__(self, settings, log, before=None, command=("train",), environ=None):
        """`before` is a module-level function that the launcher calls first. Its workers inherit what it changes."""
        self.log = Path(log)
        self.log.write_text("")
        argv = [*command, *(f"--{name}={value}" for name, value in settings.items())]
        context = multiprocessing.get_context("forkserver")
        self.process = context.Process(target=_launch, args=(argv, os.environ | (environ or {}), self.log, before))
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.join()

    def signal(self, number):
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def workers(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children() if self.process.is_alive() else []
        return []

    def wait(self):
        self.process.join(DEADLINE)
        assert self.process.exitcode is not None, f"the launcher hangs:\n{self.log.read_text()}"
        return self.process.exitcode


def start_nodes(stack, settings, folder, nodes, ranks_each=1, before=None):
    """One launcher a node, each with a scratch folder of its own under `folder`. They end with the exit stack."""
    shared = settings | {"nproc_per_node": ranks_each}
    if nodes > 1:
        port = local_placement(1).master_port
        shared |= {"num_machines": nodes, "main_process_ip": "127.0.0.1", "main_process_port": port}
    launchers = []
    for node in range(nodes):
        own = {"work_dir": folder / f"disk-{node}"} | ({"machine_rank": node} if nodes > 1 else {})
        launchers.append(stack.enter_context(Launcher(shared | own, folder / f"node-{node}.log", before)))
    return launchers


def wait_until(condition, launchers=()):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        alive = all(launcher.process.is_alive() for launcher in launchers)
        assert alive and time.monotonic() < deadline, "\n".join(launcher.log.read_text() for launcher in launchers)
        time.sleep(0.05)


def _launch(argv, environment, log, before):
    from trainer import cli
    from trainer.cluster import supervisor

    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    supervisor.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedWorker})
    if before:
        before()
    code = cli.main(argv)
    sys.stderr.flush()
    os._exit(code)


class ForkedWorker:
    """As much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, command, env, pass_fds, **options):
        self.returncode = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _become(command[command.index("-m") + 1 :], env, pass_fds)
            finally:
                os._exit(1)

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _become(argv, environment, kept):
    os.setsid()
    # Blanked, not closed: the launcher's objects live on here, and would close whatever took their numbers.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/dev/fd")} - {1, 2, nothing, *kept}:  # noqa: PTH208
        if not os.path.realpath(f"/dev/fd/{descriptor}").startswith("/dev/nvidia"):  # NVML's, which NCCL goes on with
            os.dup2(nothing, descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__")
