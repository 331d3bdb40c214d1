"""The DeepSpeed configuration that a layout stands for."""

import math
from typing import Any

from ..config import Settings
from ..job import Layout

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_WINDOW = 1000
"""fp16's loss scale halves at every overflow, and doubles after so many steps without one."""

# In elements. The engine packs each block into one parameter, and a large block has 340 million.
BUCKET = 50_000_000
PREFETCH = 350_000_000
OPTIMIZER_PIECE = 200_000_000
UNLIMITED = 10**12


def deepspeed_config(settings: Settings, layout: Layout) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": layout.zero_stage, "overlap_comm": True, "reduce_bucket_size": BUCKET}
    if layout.zero_stage < 3:
        zero["use_multi_rank_bucket_allreduce"] = False  # reduce each gradient to its owner, which sends half as much
    if layout.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if layout.offload_parameters:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    if layout.zero_stage == 3:
        zero |= {
            # A packed block is contiguous already: copying it into a bucket would only cost time.
            "contiguous_gradients": False,
            "stage3_allgather_sequential": True,
            "memory_efficient_linear": False,
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": PREFETCH,
            "stage3_max_live_parameters": UNLIMITED if layout.keep_gathered else 3 * PREFETCH,
            "stage3_max_reuse_distance": UNLIMITED if layout.keep_gathered else 0,
            "sub_group_size": OPTIMIZER_PIECE,
            "zero_hpz_partition_size": layout.node_ranks or 1,
        }
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": settings.train_batch_size,
        "gradient_accumulation_steps": settings.gradient_accumulation_steps,
        "gradient_clipping": settings.max_grad_norm,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
    if settings.mixed_precision == "bf16":
        config["bf16"] = {"enabled": True, "check_grad_overflow": True}
    if settings.mixed_precision == "fp16":
        config["fp16"] = {
            "enabled": True,
            "initial_scale_power": int(math.log2(INITIAL_LOSS_SCALE)),
            "loss_scale_window": LOSS_SCALE_WINDOW,
            "hysteresis": 1,
        }
    return config
