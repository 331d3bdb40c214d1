"""Run one experiment in a process of its own, with a time limit, and watch its memory from outside."""

import contextlib
import json
import multiprocessing
import multiprocessing.forkserver
import os
import shutil
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from .outside import machine

GIB = 2**30
TRACED_CHANGE = GIB / 20


def _forking() -> Any:
    """Importing the stack takes longer than most experiments, so they are forked from a process that has done it."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.ours", "benchmarks.baselines", "benchmarks.architectures"])
    return context


def import_ahead() -> None:
    """Let that process import while another experiment runs."""
    _forking()
    multiprocessing.forkserver.ensure_running()


def measured_before(results: Path, name: str) -> dict[str, Any]:
    """The entry to which a run of only some of its parts adds."""
    entry = json.loads(results.read_text()).get(name, {}) if results.exists() else {}
    if entry and any(entry.get(key) != value for key, value in machine().items()):
        raise SystemExit(f"{name} in {results} is from another card or other libraries: name another results file")
    return entry


def rank_zero_of(ranks: int) -> dict[str, str]:
    """The variables of a process that stands for the first of so many."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def measure(
    target: str, *arguments: Any, log: Path, limit: float, environment: dict[str, str], cold: bool = False
) -> dict[str, Any]:
    """`target` is "module.function". A `cold` experiment imports for itself, as a user's would.

    Beside the `log`, a file that ends in .memory tells how the host's memory rose and fell.
    """
    context: Any = multiprocessing.get_context("spawn") if cold else _forking()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(target, arguments, environment, log, sender))
    log.touch()
    began = time.perf_counter()
    process.start()
    sender.close()
    with gpu_memory() as peak_gpu, log.with_suffix(".memory").open("w", buffering=1) as trace:
        parent = psutil.Process(process.pid)
        family, host, traced = {parent}, 0, 0
        while not receiver.poll(0.1) and time.perf_counter() - began < limit:
            with contextlib.suppress(psutil.Error):
                family.update(members := [parent, *parent.children(recursive=True)])
                sizes = _resident(members)
                host = max(host, sum(sizes))
                if abs(sum(sizes) - traced) > TRACED_CHANGE:
                    traced = sum(sizes)
                    figures = f"host {traced / GIB:.2f} (largest process {max(sizes) / GIB:.2f}), GPU {peak_gpu():.2f}"
                    print(f"{time.perf_counter() - began:5.1f} s: {figures}, after: {_last_line(log)}", file=trace)
        seconds = time.perf_counter() - began
        try:
            result = receiver.recv() if receiver.poll() else {"error": f"no result within {limit:.0f} s"}
        except EOFError:
            result = {"error": _last_line(log) or "it died without a word"}
        with contextlib.suppress(psutil.Error):
            family.update(parent.children(recursive=True))
        _end(family)
        process.join()
    if times := result.pop("step_seconds", None):
        result["seconds_per_step"] = statistics.median(times[len(times) // 3 :])
        result["steps"] = len(times)
    return result | {"wall_seconds": seconds, "peak_gpu_gib": peak_gpu(), "peak_host_gib": host / GIB}


def _resident(processes: list[psutil.Process]) -> list[int]:
    """Small helpers, such as the compiler's, share most of their pages. Asking a large process would slow it down.

    A child that is about to start a program still has its parent's very memory, which counts once.
    """
    infos = {each: each.memory_info() for each in processes}
    large = {info for info in infos.values() if info.rss > GIB}
    return [info.rss for info in large] + [each.memory_full_info().pss for each in infos if infos[each] not in large]


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2][:300]


def _end(processes: set[psutil.Process]) -> None:
    """Their memory is free afterwards, or the next experiment would be charged for it."""
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while each.is_running() and (each.status() != psutil.STATUS_ZOMBIE or each.num_threads() > 1):
                time.sleep(0.05)


def _child(target: str, arguments: tuple[Any, ...], environment: dict[str, str], log: Path, sender: Connection) -> None:
    import importlib
    import sys

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # Linux's default, which the scripts' data loaders count on
    module, function = target.split(".")
    result = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)
    sys.stdout.flush()
    sender.send(result if isinstance(result, dict) else {})


@contextlib.contextmanager
def gpu_memory() -> Iterator[Callable[[], float]]:
    """What the driver counts, so the CUDA context and the allocator's reserve are included."""
    readings = [0]
    peak: Callable[[], float] = lambda: max(readings) / 1024  # noqa: E731
    if not shutil.which("nvidia-smi"):
        yield peak
        return
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(query, stdout=subprocess.PIPE) as watcher:
        threading.Thread(target=lambda: readings.extend(map(int, watcher.stdout)), daemon=True).start()
        yield peak
        watcher.terminate()
