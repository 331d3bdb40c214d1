"""DeepSpeed's native ops are used when they were built ahead of time. None is ever compiled during a job."""

import os
from typing import Any, NoReturn

import torch


def forbid_compiling() -> None:
    """Call before anything else imports deepspeed."""
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
    import deepspeed
    from deepspeed.ops.op_builder.builder import OpBuilder

    def refuse(builder: Any, verbose: bool = True) -> NoReturn:
        raise RuntimeError(f"DeepSpeed asked to compile its op {builder.name}, and dreamfleet compiles none in a job.")

    OpBuilder.jit_load = refuse
    # Left alone, it asks the compilers what they could build, and on a CPU builds collectives to use in place of gloo.
    deepspeed.ops.__compatible_ops__ = {}


def is_prebuilt(op: str) -> bool:
    """DeepSpeed ignores ops that were built for another accelerator than the one that it runs on."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.git_version_info import accelerator_name, installed_ops

    return bool(installed_ops.get(op)) and accelerator_name == get_accelerator()._name
