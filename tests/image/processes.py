"""Commands, daemons and waiting, for tests that drive real servers."""

import contextlib
import socket
import subprocess
import time
from pathlib import Path

PATIENCE = 600  # seconds; only a failure ever waits this long


def call(*command, check=True, **options) -> subprocess.CompletedProcess:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if check and result.returncode:
        raise AssertionError(f"{result.args} exited {result.returncode}:\n{result.stdout}\n{result.stderr}")
    return result


def succeeds(*command) -> bool:
    return call(*command, check=False).returncode == 0


def listens(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def wait_for(condition, what: str, every: float = 0.5):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(every)
    return value


@contextlib.contextmanager
def daemon(*command, logs: Path, ready=lambda: True, **options):
    name = Path(command[0]).name
    log = logs / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output, **options)

    def is_up():
        assert process.poll() is None, f"{name} exited {process.returncode}:\n{log.read_text()[-4000:]}"
        return ready()

    try:
        wait_for(is_up, f"{name}, whose log is {log}")
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
