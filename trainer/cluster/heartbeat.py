"""A worker's side of being watched: it beats, reports how it ended, and dies with its launcher, children and all."""

import contextlib
import ctypes
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from .channel import BEAT_SECONDS
from .outcome import Outcome
from .signals import StopFlag, stop_on_signals

DESCRIPTOR = "_DREAMFLEET_HEARTBEAT"
PR_SET_PDEATHSIG = 1
KILL_GROUP_AT_EOF = "trap '' HUP INT TERM USR1; while read -r beat; do :; done; kill -KILL 0"
"""Kills the process group once the launcher has hung up. The worker cannot: it dies in the same instant."""


def serve(work: Callable[[StopFlag], object]) -> NoReturn:
    """Be a worker. `work` does its own heavy imports, so that signals and heartbeats are seen to first."""
    launcher = socket.socket(fileno=int(os.environ.pop(DESCRIPTOR)))
    launcher.set_inheritable(False)
    if sys.platform == "linux":  # this holds even when the worker is too frozen to notice
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    _killer = subprocess.Popen(KILL_GROUP_AT_EOF, shell=True, stdin=launcher.fileno())
    faulthandler.enable()
    sending = threading.Lock()
    threading.Thread(target=_beat, args=(launcher, sending), daemon=True).start()
    with stop_on_signals(last_act=True) as stop:
        try:
            work(stop)
            outcome = Outcome.of(None)
        except BaseException as error:
            outcome = Outcome.of(error, f"Rank {os.environ['RANK']}")
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    with sending, contextlib.suppress(OSError):
        launcher.sendall(json.dumps({"kind": "end", "outcome": outcome.dump()}).encode() + b"\n")
    os._exit(outcome.code)  # an orderly exit would wait for process groups whose peers may be gone


def _beat(launcher: socket.socket, sending: "threading.Lock") -> None:
    with contextlib.suppress(OSError):
        while True:
            with sending:
                launcher.sendall(b"\n")
            with contextlib.suppress(BlockingIOError):
                launcher.recv(1 << 16, socket.MSG_DONTWAIT)
            time.sleep(BEAT_SECONDS)
    os.killpg(0, signal.SIGKILL)
