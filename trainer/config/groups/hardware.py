from typing import Any, Literal, Self

from pydantic import PositiveFloat, model_validator

from . import Group


class HardwareSettings(Group):
    """Speed and memory"""

    mixed_precision: Literal["no", "bf16", "fp16"] = "bf16"
    """The precision of the forward and backward passes (default: bf16; fp16 before Ampere; no on a CPU)."""
    zero_stage: Literal["auto", 0, 1, 2, 3] = "auto"
    """What to shard over the ranks: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too."""
    offload_optimizer_device: Literal["none", "cpu"] = "none"
    """Keep the optimizer in host memory (default: only when nothing else fits)."""
    offload_param_device: Literal["none", "cpu"] = "none"
    """Keep weights in host memory: at ZeRO stage 0 the blocks that the GPU has no room for, at stage 3 all (default:
    only when they do not fit)."""
    gradient_checkpointing: bool = False
    """Recompute every block in the backward pass (default: only as many as memory demands)."""
    use_8bit_adam: bool = False
    """Keep AdamW's moments in one byte each (default: only when fp32 does not fit on the GPU)."""
    stochastic_rounding: bool = False
    """Train bf16 weights with no fp32 copy, rounding at random (default: only when a copy does not fit)."""
    fp8_base: bool = False
    """Store a LoRA's frozen base in fp8. false keeps it exact, unless --base_precision says otherwise."""
    base_precision: Literal["auto", "fp8", "int8", "nf4"] = "auto"
    """How a LoRA's frozen base is stored. int8 is the size of fp8 and more exact; nf4 is half that size and less
    exact. auto takes int8 when an exact base does not fit, or would stream too slowly."""
    fp8_matmul: bool = False
    """Multiply by a LoRA's frozen base in 8 bits: faster and less exact. Needs bf16 and an Ada GPU or a later one."""
    allow_tf32: bool = False
    """Let fp32 matrix products round their inputs to TF32, on Ampere and later."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Compile the denoiser's blocks. auto does so on a GPU when the run is long enough to repay it. off also
    turns off fused kernels and CUDA graphs."""
    gpu_memory: PositiveFloat | None = None
    """GiB to use on each GPU (default: all of it). With `plan`, describes GPUs that this machine lacks."""
    host_memory: PositiveFloat | None = None
    """GiB of host memory to plan for on each node (default: the container's limit)."""

    @model_validator(mode="before")
    @classmethod
    def _fp8_is_asked_for_by_either_name(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"fp8_base": True} | values if values.get("base_precision") == "fp8" else values

    @model_validator(mode="after")
    def _one_base_precision(self) -> Self:
        if self.base_precision != "auto" and self.fp8_base != (self.base_precision == "fp8"):
            switch = "--fp8_base" if self.fp8_base else "--no_fp8_base"
            raise ValueError(f"--base_precision {self.base_precision} contradicts {switch}. Keep one")
        return self
