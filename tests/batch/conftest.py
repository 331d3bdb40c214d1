import json
import os
import socket
import sys
import threading
from types import SimpleNamespace

import pytest

from tests import harness
from tests.storage.buckets import bucket, s3_server  # noqa: F401
from trainer.cluster import heartbeat, supervisor
from trainer.commands.batch import backlog


def _be_worker(environment, launcher, orders, before):
    from trainer import worker

    os.setsid()
    os.dup2(orders.fileno(), 0)
    os.environ.clear()
    os.environ.update(environment | {heartbeat.DESCRIPTOR: str(launcher.detach())})
    del sys.argv[1:]
    if before:
        before()
    heartbeat.serve(worker.work)


@pytest.fixture
def workers(monkeypatch):
    """Real workers, forked from the harness's server to spare them the imports. Each first calls `workers.before`."""
    workers, starting = SimpleNamespace(started=[], before=None), threading.Lock()

    def popen(command, env, pass_fds, stdin, **_):
        with starting, socket.socket(fileno=os.dup(*pass_fds)) as ours, socket.socket(fileno=os.dup(stdin)) as orders:
            process = harness._context.Process(target=_be_worker, args=(env, ours, orders, workers.before))
            process.start()
        workers.started.append(process)

        def poll():
            with starting:  # starting one polls all the others
                return process.exitcode

        return SimpleNamespace(
            pid=process.pid, poll=poll, wait=lambda _: None, send_signal=lambda _: process.terminate()
        )

    harness.on_ranks(1, int)  # starts the server, which must not inherit a launcher's blocked signals
    monkeypatch.setattr(supervisor, "subprocess", SimpleNamespace(**vars(supervisor.subprocess) | {"Popen": popen}))
    monkeypatch.setattr(backlog, "LOOK_SECONDS", 0.1)
    yield workers
    for process in workers.started:
        process.kill()


@pytest.fixture
def runs_file(settings, tmp_path):
    """Write a file of runs, each with its output in `out-NUMBER` unless it names another."""

    def write(*runs, file="runs.yaml", **top):
        numbered = [{"output_dir": str(tmp_path / f"out-{number}")} | run for number, run in enumerate(runs)]
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(json.dumps(settings(rank=2) | top | ({"runs": numbered} if runs else {})))
        return str(tmp_path / file)

    return write
