"""Real launchers whose workers are puppets."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from trainer.cluster import network

HERE = Path(__file__).parent
DEADLINE = 300


def wait_until(condition, deadline=DEADLINE, pause=0.05):
    end = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(pause)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def as_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            super().__init__(command, **{"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} | options)

    @property
    def said(self):
        return self.log.read_text()

    @property
    def last_line(self):
        return self.said.splitlines()[-1]

    def ends_with(self, code):
        assert self.wait(DEADLINE) == code, self.said
        return self


class Puppets:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def running(self, ranks):
        """Wait for them all, and return what each says of itself."""
        files = [self.folder / f"running-{rank}" for rank in range(ranks)]
        wait_until(lambda: all(file.exists() for file in files))
        return [json.loads(file.read_text()) for file in files]

    def order(self, order, *ranks):
        for rank in ranks:
            (self.folder / "part").write_text(order)
            (self.folder / "part").rename(self.folder / f"order-{rank}")

    def did(self, what):
        return sorted(int(file.name[-1]) for file in self.folder.glob(f"{what}-?"))

    def reset(self):
        for file in self.folder.glob("*-?"):
            file.unlink()


class Stage(Puppets):
    def __init__(self, folder, settings):
        super().__init__(folder)
        self.reservation = network.bind(0, private=True)
        self.settings, self.port, self.launchers = settings, self.reservation.getsockname()[1], []

    def start(self, environ=None, options=None, **settings):
        command = [sys.executable, "-P", HERE / "standin.py", HERE / "puppet.py", *as_flags(self.settings | settings)]
        environ = os.environ | {"STAGE": str(self.folder)} | (environ or {})
        log = self.folder / f"launcher{len(self.launchers)}.log"
        self.launchers.append(Process(command, log, env=environ, **options or {}))
        return self.launchers[-1]

    def node(self, rank, of=2, **settings):
        place = {"num_machines": of, "machine_rank": rank, "main_process_ip": "127.0.0.1"}
        own = {"work_dir": self.folder / f"disk{rank}", "outcome_file": self.folder / f"outcome{rank}"}
        return self.start(**place | {"main_process_port": self.port} | own | settings)

    def nodes(self, count, **settings):
        return [self.node(rank, count, **settings) for rank in range(count)]

    def close(self):
        self.reservation.close()
        (self.folder / "over").touch()  # for the puppets' children, in case they were left behind
        for launcher in self.launchers:
            launcher.kill()
            launcher.wait()
