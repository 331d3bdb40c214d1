"""Whether the installed torch can use the GPUs, without importing it. Left alone, it would fall back to the CPU."""

import functools
import importlib.util
import logging
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..base.errors import BadInput, Failure
from .gpus import Gpu, driver

log = logging.getLogger(__name__)

EXPOSE_GPUS = "In a container, pass --gpus all to Docker or --nv to Apptainer, or request nvidia.com/gpu."
SIGNS_OF_GPUS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")
OR_CPU = "To run on the CPU instead, give --cpu."
OLDEST_DRIVERS = {12: 525, 13: 580}
IMAGES = {
    "the default image (CUDA 13)": (13, (7, 5), (12, 9)),
    "the CUDA 12 image": (12, (7, 0), (9, 0)),
}
"""CUDA's major version, and the oldest and the newest compute capability."""


class Torch(NamedTuple):
    version: str
    cuda: tuple[int, int] | None


def require_usable_gpus(local_ranks: Iterable[int]) -> None:
    """Raises unless torch can run on the GPUs of these workers, or there is no GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    found = driver()
    if found.error:
        raise Failure(
            f"The NVIDIA driver does not work: {found.error}. "
            f"Run nvidia-smi. Reload the driver or reboot the node. {OR_CPU}"
        )
    if not found.gpus and was_given_gpus():
        log.warning("This job was given GPUs but sees none, so it runs on the CPU. %s", EXPOSE_GPUS)
    if not (found.gpus and found.cuda and (torch := installed_torch())):
        return
    for gpu in sorted({found.gpus[local_rank % len(found.gpus)] for local_rank in local_ranks}):
        if reason := _why_unusable(torch, found.cuda, gpu):
            raise BadInput(f"{reason} {_remedy(found.cuda, gpu)} {OR_CPU}")


def was_given_gpus() -> bool:
    return any(os.environ.get(name, "") not in ("", "-1") for name in SIGNS_OF_GPUS)


def installed_torch() -> Torch | None:
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return None
    values = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    major, minor = (values["cuda"] or "0.0").split(".")[:2]
    return Torch(values["__version__"], (int(major), int(minor)) if values["cuda"] else None)


def _why_unusable(torch: Torch, supported: tuple[int, int], gpu: Gpu) -> str | None:
    if not torch.cuda:
        return f"torch {torch.version} was built without CUDA, so it cannot use the {gpu.name}."
    build = f"torch {torch.version}, built for CUDA {_dotted(torch.cuda)}"
    if supported[0] < torch.cuda[0]:  # within one major version, any driver will do
        return f"The NVIDIA driver is too old for {build}: it supports CUDA up to {_dotted(supported)}."
    if (8, 0) <= gpu.capability <= ((12, 1) if torch.cuda >= (12, 8) else (9, 0)):
        return None  # every release has these, so only other GPUs wait for torch to be asked
    if not (architectures := _architectures()):
        return None
    # The driver compiles PTX for later GPUs, but only PTX that is no newer than itself.
    if any(_runs_on(name, gpu, reads_ptx=supported >= torch.cuda) for name in architectures):
        return None
    return (
        f"There are no kernels for the {gpu.name} (sm_{gpu.capability[0]}{gpu.capability[1]}) in {build}. "
        f"It has {' '.join(architectures)}, and the driver supports CUDA up to {_dotted(supported)}."
    )


@functools.cache
def _architectures() -> list[str]:
    """`torch.cuda.get_arch_list()`, which itself needs a working GPU. Empty if torch does not say."""
    command = [sys.executable, "-P", "-c", "import torch; print(torch._C._cuda_getArchFlags())"]
    try:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    except subprocess.SubprocessError:
        return []
    return re.findall(r"\b(?:sm|compute)_\d+[af]?\b", reply.stdout)


def _runs_on(architecture: str, gpu: Gpu, *, reads_ptx: bool) -> bool:
    kind, number = architecture.split("_")
    built = divmod(int(number.rstrip("af")), 10)
    if built > gpu.capability or (kind == "compute" and not reads_ptx):
        return False
    if number.endswith("a"):  # for that one architecture
        return built == gpu.capability
    return built[0] == gpu.capability[0] or (kind == "compute" and number.isdecimal())


def _remedy(supported: tuple[int, int], gpu: Gpu) -> str:
    fitting = {image: cuda for image, (cuda, oldest, newest) in IMAGES.items() if oldest <= gpu.capability <= newest}
    ways = [
        f"use {image}" if cuda <= supported[0] else f"update the driver to {OLDEST_DRIVERS[cuda]} or newer for {image}"
        for image, cuda in reversed(fitting.items())
    ]
    if not ways:
        return "Neither image supports this GPU. Install a torch that does, or choose others with CUDA_VISIBLE_DEVICES."
    return f"Install a torch that fits, or {', or '.join(ways)}: see docs/docker.md."


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)
