"""A job in a few words and figures, for the log and for `plan`."""

import math

from ..job import Job
from .memory import GIB, Footprint, compiler_on_host
from .traffic import Traffic, over_pcie
from .workload import Workload

STORING_RATE = 0.5 * GIB
"""Bytes a second that a node is assumed to get into its folder or bucket. Each save logs what it really took."""


def memory(job: Job) -> dict[str, float]:
    """Predictions for one rank, but for the checkpoint, which is of all."""
    work = Workload.of_job(job)
    footprint = Footprint.of(work, job.settings, job.layout, job.world_size)
    traffic = Traffic.of(work, job.settings, job.layout, job.world_size)
    sizes = vars(footprint) | {"sent_per_step": traffic.total, "between_nodes": traffic.among_all * (job.nodes > 1)}
    sizes["pcie_per_step"] = over_pcie(work, job.settings, job.layout, job.world_size)
    sizes["host_peak"] = max(footprint.host, footprint.host_training + _save_buffers(job, footprint))
    return {
        "trained_parameters": work.trained,
        **{f"{name}_gib": round(size / GIB, 3) for name, size in sizes.items()},
        "checkpoint_seconds": round(footprint.checkpoint / job.nodes / STORING_RATE, 1),
    }


def _save_buffers(job: Job, footprint: Footprint) -> float:
    """A save copies state out of the GPU into as much as half of the host memory that the worker itself leaves."""
    worker = footprint.host_training - compiler_on_host(job.settings, job.layout)
    left = (job.settings.host_memory or math.inf) * GIB * job.nodes / job.world_size - worker
    return 0 if job.layout.offload_optimizer else min(footprint.checkpoint / job.world_size, max(0, left) / 2)


def headline(job: Job) -> str:
    settings, layout = job.settings, job.layout
    method = f"a LoRA of rank {settings.rank}" if settings.method == "lora" else "all weights"
    options = {
        f"ZeRO-{layout.zero_stage}": layout.zero_stage,
        "optimizer offloaded": layout.offload_optimizer,
        "weights offloaded": layout.offload_parameters and not layout.streams,
        f"{layout.streamed_blocks} blocks streamed": layout.streamed_blocks,
        f"{layout.recompute:.0%} of blocks recomputed": layout.recompute,
        "a copy of the weights in each node": layout.node_ranks,
        "compiled": layout.compile,
        "CUDA graph": layout.cuda_graph,
        "8-bit AdamW": layout.eight_bit_adam,
        "stochastic rounding": layout.stochastic_rounding,
        f"{layout.frozen_codec} base": layout.frozen_codec,
        "fp8 products": layout.fp8_matmul,
    }
    how = ["fp32" if settings.mixed_precision == "no" else settings.mixed_precision, *filter(options.get, options)]
    return (
        f"{job.model.spec.title}: {method}{', with the text encoder,' if settings.train_text_encoder else ''} "
        f"at {', '.join(map(str, settings.resolutions))} px, "
        f"{settings.max_train_steps} steps of {job.global_batch_size} "
        f"on {job.world_size} rank{'s' * (job.world_size > 1)} ({', '.join(how)})"
    )
