"""Checks of this node that need no torch."""

import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...base.errors import BadInput, Failure
from ...base.storage import is_remote, open_store
from ...base.storage.scratch import human_size
from ...cluster import fabric
from ...cluster.compatibility import EXPOSE_GPUS, require_usable_gpus, was_given_gpus
from ...cluster.environment import threads_per_worker
from ...cluster.gpus import driver
from ...cluster.placement import Placement
from ...cluster.sharing import too_few_gpus
from .findings import Finding

ROOMY_DISK = 50e9


def check_node(placement: Placement, work_dir: Path, output_dir: str | None, share_gpus: bool = False) -> list[Finding]:
    findings = [*_gpus(placement, share_gpus), *_torch(placement), _cpus(placement), _shared_memory(placement)]
    findings += [_disk(work_dir), *_network(placement)]
    return [*findings, _output(output_dir)] if output_dir else findings


def _gpus(placement: Placement, share_gpus: bool) -> Iterator[Finding]:
    found = driver()
    if found.error:
        yield Finding("problem", "driver", found.error, "Run nvidia-smi. Reload the driver or reboot the node.")
    elif found.cuda is None:
        promised = was_given_gpus()
        text = "no NVIDIA driver, " + ("although this job was given GPUs" if promised else "so training is on the CPU")
        yield Finding("warning", "driver", text, f"Install one. {EXPOSE_GPUS}")
    else:
        yield Finding("ok", "driver", "supports CUDA up to {}.{}".format(*found.cuda))
        kinds = sorted({f"{gpu.name} ({gpu.memory / 2**30:.0f} GiB)" for gpu in found.gpus})
        if not found.gpus:
            yield Finding("warning", "GPUs", "none is visible", f"Check CUDA_VISIBLE_DEVICES. {EXPOSE_GPUS}")
        elif refusal := too_few_gpus(placement, os.environ):
            text = f"{len(found.gpus)} for {placement.nproc_per_node} workers"
            if share_gpus:
                yield Finding("warning", "GPUs", f"{text}, shared", "For speed, give each worker a GPU of its own.")
            else:
                yield Finding("problem", "GPUs", text, refusal)
        elif len(kinds) > 1:
            fix = "The slowest sets the pace. Choose equal ones with CUDA_VISIBLE_DEVICES."
            yield Finding("warning", "GPUs", f"mixed: {', '.join(kinds)}", fix)
        else:
            yield Finding("ok", "GPUs", f"{len(found.gpus)} × {kinds[0]}")


def _torch(placement: Placement) -> Iterator[Finding]:
    try:
        if driver().gpus:
            require_usable_gpus(placement.local_ranks)
    except BadInput as refusal:
        yield Finding("problem", "torch", "cannot use this node's GPUs", str(refusal))


def _cpus(placement: Placement) -> Finding:
    threads = threads_per_worker(placement, os.environ)
    text = f"{threads} for each worker"
    if threads < 2 and driver().gpus:
        return Finding("warning", "CPUs", text, "A GPU waits for its host. Ask for 4 or more CPUs for each GPU.")
    return Finding("ok", "CPUs", text)


def _shared_memory(placement: Placement) -> Finding:
    size = fabric.shared_memory()
    if size < fabric.ENOUGH_SHARED_MEMORY and placement.nproc_per_node > 1 and driver().gpus:
        return Finding("warning", "/dev/shm", f"{human_size(size)}: NCCL may run out", fabric.MOUNT_SHARED_MEMORY)
    return Finding("ok", "/dev/shm", human_size(size))


def _disk(work_dir: Path) -> Finding:
    free = shutil.disk_usage(work_dir).free
    text = f"{human_size(free)} free in {work_dir}"
    if free < ROOMY_DISK:
        fix = "Downloads and staged checkpoints go here. For a large model, point --work_dir at a larger local disk."
        return Finding("warning", "scratch disk", text, fix)
    return Finding("ok", "scratch disk", text)


def _network(placement: Placement) -> Iterator[Finding]:
    if adapters := ", ".join(fabric.fast_adapters()):
        if obstacle := fabric.why_unusable(os.environ):
            yield Finding("warning", "network", f"NCCL cannot use {adapters}", obstacle)
        else:
            yield Finding("ok", "network", f"RDMA through {adapters}")
    elif placement.nodes > 1:
        yield Finding("ok", "network", "TCP, since there is no RDMA adapter")


def _output(location: str) -> Finding:
    topic, key = "bucket" if is_remote(location) else "output", f".dreamfleet/doctor-{secrets.token_hex(8)}"
    try:
        store = open_store(location)
        store.write(key, key.encode())
        try:
            intact = key in store.list(key) and store.read(key) == key.encode()
        finally:
            store.delete([key])
    except Failure as error:
        return Finding("problem", topic, f"cannot use {location}", str(error))
    if not intact:
        return Finding("problem", topic, f"{location} does not return what was just written", "Use another store.")
    return Finding("ok", topic, f"can write, list, read and delete in {location}")
