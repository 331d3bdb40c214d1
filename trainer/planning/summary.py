"""A job in a few words and figures, for the log and for `plan`."""

from ..job import Job
from .memory import GIB, Footprint
from .workload import Workload


def memory(job: Job) -> dict[str, float]:
    """Predictions for one rank, but for the checkpoint, which is of all."""
    work = Workload.of_job(job)
    footprint = Footprint.of(work, job.settings, job.layout, job.world_size)
    sizes = {f"{name}_gib": round(size / GIB, 3) for name, size in vars(footprint).items()}
    return {"trained_parameters": work.trained, **sizes}


def headline(job: Job) -> str:
    settings, layout = job.settings, job.layout
    method = f"a LoRA of rank {settings.rank}" if settings.method == "lora" else "all weights"
    options = {
        f"ZeRO-{layout.zero_stage}": layout.zero_stage,
        "optimizer offloaded": layout.offload_optimizer,
        "weights offloaded": layout.offload_parameters,
        f"{layout.recompute:.0%} of blocks recomputed": layout.recompute,
        "compiled": layout.compile,
        "CUDA graph": layout.cuda_graph,
        "8-bit AdamW": layout.eight_bit_adam,
        "stochastic rounding": layout.stochastic_rounding,
        "fp8 base": layout.fp8_frozen,
        "fp8 products": layout.fp8_matmul,
    }
    how = ["fp32" if settings.mixed_precision == "no" else settings.mixed_precision, *filter(options.get, options)]
    return (
        f"{job.model.row.title}: {method}{', with the text encoder,' if settings.train_text_encoder else ''} "
        f"at {settings.resolution} px, {settings.max_train_steps} steps of {job.global_batch_size} "
        f"on {job.world_size} rank{'s' * (job.world_size > 1)} ({', '.join(how)})"
    )
