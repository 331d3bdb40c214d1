"""The benchmark's jobs, each with the baselines that it is measured beside."""

from dataclasses import dataclass, field
from typing import Any

PROMPT, CLASS_PROMPT = "a photo of sks dog", "a photo of a dog"
REHEARSAL_SIDE = 64
TERAFLOP = {
    ("flux", "lora"): 164,
    ("flux", "full"): 223,
    ("sd15", "full"): 2.41,
    ("sdxl", "lora"): 14.2,
    ("sd35", "lora"): 26.7,
    ("flux2-dev", "lora"): 595,
    ("qwen-image", "lora"): 149,
}
"""The denoiser's two passes over one picture, with nothing recomputed, as torch's FlopCounterMode counts them."""


@dataclass(frozen=True)
class Baseline:
    program: str
    """One of diffusers' example scripts, "kohya", or "zero3" or "fsdp2" for the bare step under that engine."""
    flags: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    steps: int = 14
    compiled: bool = False
    alias: str = ""

    @property
    def name(self) -> str:
        return self.alias or self.program


@dataclass(frozen=True)
class Case:
    model: str
    settings: dict[str, Any]
    baselines: tuple[Baseline, ...] = ()
    prior: bool = False
    ranks: int = 1
    """More than 1: this GPU plays one rank of so many, with true memory and compute and no network."""
    whole: bool = False
    """Run the command line from a cold start to an export, and load that with stock diffusers."""
    samples: bool = False
    """Then draw a picture of two steps with `sample`, which takes the run's cap."""
    steps: int = 14

    @property
    def teraflop(self) -> float:
        """The arithmetic of one step."""
        pictures = self.settings.get("global_batch_size", 1) * (1 + self.prior)
        return TERAFLOP[self.model, "lora" if "rank" in self.settings else "full"] * pictures


FLUX_LORA = {"rank": 16}
SDXL_EXAMPLE = {"rank": 4, "global_batch_size": 4}
FLUX_SCRIPT = "--rank 16 --resolution 1024 --mixed_precision bf16 --cache_latents --allow_tf32 --guidance_scale 1"
COMPILED_SCRIPT = Baseline("train_dreambooth_lora_flux.py", FLUX_SCRIPT, steps=8, compiled=True, alias="compiled")
KOHYA_LORA = (
    "--network_module networks.lora_flux --network_dim 16 --network_train_unet_only --resolution 1024 --sdpa"
    " --mixed_precision bf16 --cache_latents --cache_text_encoder_outputs --max_data_loader_n_workers 2"
    " --optimizer_type AdamW --optimizer_args fused=True --learning_rate 1e-4"
    " --guidance_scale 1 --timestep_sampling flux_shift --model_prediction_type raw"
)
KOHYA = Baseline("kohya", f"{KOHYA_LORA} --highvram --lowram", steps=8)
"""`--lowram` only spares the weights a trip through host memory before the first step."""
KOHYA_8GB = Baseline(
    "kohya", f"{KOHYA_LORA} --fp8_base --blocks_to_swap 28 --gradient_checkpointing", steps=6, alias="kohya-8gb"
)
"""What its manual advises for a card of 8 GB."""
KOHYA_24GB = Baseline(
    "kohya",
    "--resolution 1024 --sdpa --highvram --gradient_checkpointing --mixed_precision bf16 --full_bf16"
    " --cache_latents --cache_text_encoder_outputs --max_data_loader_n_workers 2 --learning_rate 5e-5"
    " --optimizer_type adafactor --optimizer_args relative_step=False scale_parameter=False warmup_init=False"
    " --lr_scheduler constant_with_warmup --max_grad_norm 0 --fused_backward_pass --blocks_to_swap 8"
    " --guidance_scale 1 --timestep_sampling shift --discrete_flow_shift 3.1582 --model_prediction_type raw",
    steps=6,
    alias="kohya-24gb",
)
"""Its manual's command for all of Flux on a card of 24 GB, with the caches in memory."""
PEERS = KOHYA, KOHYA_8GB, COMPILED_SCRIPT
"""Flux LoRAs. `--only` can set them beside any job."""
LOADERS = "--dataloader_num_workers 4"
SD_SCRIPT = f"--resolution 512 --allow_tf32 {LOADERS}"
LORA_SCRIPT = "--rank 16 --resolution 1024 --mixed_precision bf16 --allow_tf32"
OFFLOAD = {
    "zero_stage": 2,
    "offload_optimizer_device": "cpu",
    "mixed_precision": "fp16",
    "gradient_checkpointing": True,
}
OFFLOAD_SCRIPT = Baseline(
    "train_dreambooth.py",
    f"{SD_SCRIPT} --mixed_precision fp16 --gradient_checkpointing",
    {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2",
        "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1",
    },
    steps=10,
)
PREVIEWS = {"validation_prompt": (PROMPT,), "num_validation_images": 1, "num_inference_steps": 2}
PICTURES = PREVIEWS | {"num_class_images": 7}
"""More class images than are given, so that some are generated."""
COMPILED = {"compile": "on"}  # as `auto` decides for a run of real length

CASES = {
    "flux-lora": Case(
        "flux",
        FLUX_LORA | COMPILED,
        (Baseline("train_dreambooth_lora_flux.py", FLUX_SCRIPT), KOHYA, COMPILED_SCRIPT),
        whole=True,
    ),
    "flux-lora-fp8": Case(
        "flux",
        FLUX_LORA | COMPILED | {"fp8_matmul": True},
        (Baseline("train_dreambooth_lora_flux.py", FLUX_SCRIPT),),
    ),
    "flux-lora-8gb": Case(
        "flux",
        FLUX_LORA | PREVIEWS | {"gpu_memory": 7.3, "host_memory": 20},  # too short to be compiled, unlike a real run
        (KOHYA_8GB,),
        whole=True,
        samples=True,
        steps=9,
    ),
    "flux-lora-24gb": Case(
        "flux",
        FLUX_LORA | COMPILED | PICTURES | {"gpu_memory": 22, "host_memory": 8},
        (Baseline("train_dreambooth_lora_flux.py", f"{FLUX_SCRIPT} --gradient_checkpointing", steps=6),),
        prior=True,
        whole=True,
        steps=8,
    ),
    "flux-lora-11gb": Case(
        "flux",
        FLUX_LORA | PICTURES | {"gpu_memory": 11, "zero_stage": 3, "offload_param_device": "cpu"},
        prior=True,
        whole=True,
        steps=6,
    ),
    "flux-full-24gb": Case(
        "flux", PREVIEWS | {"gpu_memory": 22, "host_memory": 40}, (KOHYA_24GB,), whole=True, steps=9
    ),
    "flux-full-24gb-adafactor": Case(
        "flux", {"gpu_memory": 22, "host_memory": 40, "optimizer": "adafactor"}, (KOHYA_24GB,), steps=9
    ),
    "flux-full-zero3": Case(
        "flux",
        COMPILED | {"zero_stage": 3, "gpu_memory": 70},
        (Baseline("zero3", steps=6), Baseline("fsdp2", steps=8)),
        ranks=8,
        steps=9,
    ),
    "flux-full-zero3-of-4": Case(
        "flux",
        COMPILED | {"zero_stage": 3, "gpu_memory": 79},
        (Baseline("zero3", steps=6),),
        ranks=4,
        steps=9,
    ),
    "flux-full-1gpu": Case("flux", COMPILED | {"gpu_memory": 79}, steps=8),
    "flux-full-1gpu-adafactor": Case("flux", COMPILED | {"gpu_memory": 79, "optimizer": "adafactor"}, steps=8),
    "sd15-full": Case(
        "sd15",
        {},
        (Baseline("train_dreambooth.py", f"{SD_SCRIPT} --mixed_precision bf16", steps=30),),
        prior=True,
        steps=40,
    ),
    "sd15-8gb": Case("sd15", {"gpu_memory": 7}, (OFFLOAD_SCRIPT,), prior=True, whole=True, steps=40),
    "sd15-zero2-offload": Case("sd15", OFFLOAD | {"gpu_memory": 7}, prior=True, whole=True),
    "sd15-zero3-text-encoder": Case(
        "sd15", {"zero_stage": 3, "train_text_encoder": True, "num_class_images": 8}, prior=True, whole=True
    ),
    "sdxl-lora": Case("sdxl", {"rank": 16}, (Baseline("train_dreambooth_lora_sdxl.py", f"{LORA_SCRIPT} {LOADERS}"),)),
    "sdxl-lora-one-pass": Case("sdxl", SDXL_EXAMPLE, prior=True, steps=9),
    "sdxl-lora-four-passes": Case("sdxl", SDXL_EXAMPLE | {"train_batch_size": 1}, prior=True, steps=9),
    "sd35-lora": Case(
        "sd35",
        {"rank": 16},
        # With --cache_latents the script crashes in bf16.
        (Baseline("train_dreambooth_lora_sd3.py", f"{LORA_SCRIPT} {LOADERS} --max_sequence_length 256"),),
    ),
    "qwen-lora-24gb": Case(
        "qwen-image", {"rank": 16} | COMPILED | PREVIEWS | {"gpu_memory": 22, "host_memory": 28}, whole=True, steps=9
    ),
    "flux2-dev-lora-24gb": Case(
        "flux2-dev", {"rank": 16} | COMPILED | PREVIEWS | {"gpu_memory": 22, "host_memory": 48}, whole=True, steps=9
    ),
}
