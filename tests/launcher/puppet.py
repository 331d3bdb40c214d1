"""A worker with no torch. In the folder $STAGE it says that it runs, and waits to be told how to end."""

import ctypes
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from trainer.base.errors import BadInput, Failure, Stopped
from trainer.cluster.heartbeat import serve

STAGE, RANK = Path(os.environ["STAGE"]), os.environ["RANK"]
ERRORS = {
    "crash": ZeroDivisionError("the real cause"),
    "broken collective": RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.1]:1234"),
    "bad input": BadInput("That is a bad photo."),
    "failure": Failure("The gradients were not finite."),
}


def tell(name, content=""):
    (STAGE / f"{name}-{RANK}.part").write_text(content)
    (STAGE / f"{name}-{RANK}.part").rename(STAGE / f"{name}-{RANK}")


def everyone(name):
    return all((STAGE / f"{name}-{rank}").exists() for rank in range(int(os.environ["WORLD_SIZE"])))


def work(stop):
    child = subprocess.Popen(["sh", "-c", 'until [ -e "$STAGE/over" ] || [ ! -d "$STAGE" ]; do sleep 1; done'])
    pids = {"launcher": os.getppid(), "pid": os.getpid(), "child": child.pid}
    tell("running", json.dumps(pids | {"environ": dict(os.environ)}))
    while not (STAGE / f"order-{RANK}").exists():
        if stop.is_set() or any(STAGE.glob("stopping-?")):  # real ranks agree through a collective
            return save()
        time.sleep(0.02)
    order = (STAGE / f"order-{RANK}").read_text()
    if order == "hold the interpreter":
        tell("busy")
        sys.setswitchinterval(1000)
        deadline = time.monotonic() + 7
        while time.monotonic() < deadline:
            ctypes.PyDLL(None).usleep(100)
    if order == "abort":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if order in ERRORS:
        raise ERRORS[order]
    return None


def save():
    tell("stopping")
    while (STAGE / "slow-save").exists() or not everyone("stopping"):
        time.sleep(0.02)
    tell("saved")
    raise Stopped("Stopped at step 7. Run the same command to continue.")


if __name__ == "__main__":
    serve(work)
