"""Checks of torch, DeepSpeed's ops and the collectives. They run in a worker, on every rank."""

import os
import shutil
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ...cluster.gpus import driver
from ...engine.ops import forbid_compiling, is_prebuilt
from ...engine.world import World
from .findings import Finding

ROUNDS = 5
MEBIBYTES = {"cuda": 256, "cpu": 8}
SLOW_NETWORK = 5.0
"""GB/s. Below this, sharded full fine-tuning spends most of each step waiting."""


def check_stack(nodes: int) -> list[Finding]:
    world = World.join()
    findings = [_torch(world), *_ops(world), *_all_reduce(world, nodes)]
    world.leave()
    return findings


def _torch(world: World) -> Finding:
    text = f"{torch.__version__}, built for " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU")
    if driver().gpus and world.device.type != "cuda":
        fix = "Update the driver, or install a torch that was built for the CUDA that it supports."
        return Finding("problem", "torch", f"{text}, cannot use this node's GPUs", fix)
    return Finding("ok", "torch", text)


def _ops(world: World) -> Iterator[Finding]:
    forbid_compiling()
    on_gpu = world.device.type == "cuda"
    if not (missing := [op for op in ("cpu_adam", "fused_adam") if not is_prebuilt(op)]):
        yield Finding("ok", "DeepSpeed ops", "cpu_adam and fused_adam are prebuilt")
    elif on_gpu and "cpu_adam" in missing:
        fix = "Use the image, or reinstall deepspeed with DS_BUILD_CPU_ADAM=1 DS_BUILD_FUSED_ADAM=1."
        yield Finding("warning", "DeepSpeed ops", "cpu_adam is not prebuilt, so offloading uses torch's AdamW", fix)
    else:
        yield Finding("ok", "DeepSpeed ops", f"torch's AdamW stands in for {' and '.join(missing)}")
    if on_gpu and not any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))):
        yield Finding("warning", "compiler", "none, and Triton needs one to compile blocks", "Install gcc.")


def _all_reduce(world: World, nodes: int) -> Iterator[Finding]:
    if world.size == 1:
        return
    mebibytes = MEBIBYTES[world.device.type]
    values = torch.empty(mebibytes << 18, device=world.device)
    seconds, correct = [], True
    for _ in range(1 + ROUNDS):  # the first also sets up the connections
        values.fill_(world.rank % 7 + 1)[0].item()  # reading waits for the GPU
        world.barrier()
        began = time.perf_counter()
        dist.all_reduce(values)
        values[-1].item()
        seconds.append(time.perf_counter() - began)
        correct &= bool((values == sum(rank % 7 + 1 for rank in range(world.size))).all())

    # "Bus bandwidth", as nccl-tests report it: what each link carries, whatever the number of ranks.
    rate = values.nbytes * 2 * (world.size - 1) / world.size / sorted(seconds[1:])[ROUNDS // 2] / 1e9
    text = f"{rate:.3g} GB/s over {dist.get_backend()} ({mebibytes} MiB, {world.size} ranks on {nodes} node(s))"
    if world.any(not correct)[0]:
        fix = "Data is corrupted between GPUs. Try NCCL_P2P_DISABLE=1, and check PCI ACS and the IOMMU."
        yield Finding("problem", "all-reduce", "gave a wrong sum", fix)
    elif rate < SLOW_NETWORK and world.device.type == "cuda":
        fix = "LoRA will be fine. For full fine-tuning, enable RDMA or name a faster NCCL_SOCKET_IFNAME."
        yield Finding("warning", "all-reduce", text, fix)
    else:
        yield Finding("ok", "all-reduce", text)
