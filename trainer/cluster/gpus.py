"""The GPUs that a worker will see, without importing torch.

The driver itself is asked, because only it applies `CUDA_VISIBLE_DEVICES`, MIG and cgroups exactly as it will for the
workers. This file runs as a script to do so, since a process that has initialised CUDA can no longer fork.
"""

import ctypes
import functools
import json
import os
import subprocess
import sys
from typing import Any, NamedTuple

NO_DEVICE = 100
CAPABILITY_ATTRIBUTES = (75, 76)


class Gpu(NamedTuple):
    name: str
    memory: int
    """In bytes."""
    capability: tuple[int, int]


class Driver(NamedTuple):
    cuda: tuple[int, int] | None = None
    """The newest CUDA that it supports. None if there is no driver."""
    gpus: tuple[Gpu, ...] = ()
    error: str = ""


def visible_gpus() -> list[Gpu]:
    return list(driver().gpus)


def driver() -> Driver:
    return _driver(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _driver(visible_devices: str | None) -> Driver:
    """Asked again once --cpu or --gpu_ids has changed what is visible."""
    try:
        reply = subprocess.run([sys.executable, "-I", "-S", __file__], capture_output=True, timeout=120, check=True)
    except subprocess.SubprocessError:
        return Driver(error="the driver hung or crashed when asked for its GPUs")
    found = json.loads(reply.stdout.splitlines()[-1])
    gpus = tuple(Gpu(name, memory, tuple(capability)) for name, memory, capability in found.get("gpus", ()))
    return Driver(tuple(found["cuda"]) if "cuda" in found else None, gpus, found.get("error", ""))


def _ask_driver() -> dict[str, Any]:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}

    def query(function: Any, *arguments: int, kind: Any = ctypes.c_int) -> int:
        answer = kind()
        function(ctypes.byref(answer), *arguments)
        return int(answer.value)

    version = query(cuda.cuDriverGetVersion)
    found: dict[str, Any] = {"cuda": (version // 1000, version % 1000 // 10), "gpus": []}
    if status := cuda.cuInit(0):
        return found if status == NO_DEVICE else found | {"error": f"cuInit failed with error {status}"}
    for ordinal in range(query(cuda.cuDeviceGetCount)):
        device = query(cuda.cuDeviceGet, ordinal)
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        memory = query(cuda.cuDeviceTotalMem_v2, device, kind=ctypes.c_size_t)
        capability = [query(cuda.cuDeviceGetAttribute, attribute, device) for attribute in CAPABILITY_ATTRIBUTES]
        found["gpus"].append((name.value.decode(), memory, capability))
    return found


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
