from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from . import Group

Fraction = Annotated[float, Field(ge=0, lt=1)]
Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"]
TEXT_ENCODER_LAYERS = "q_proj,k_proj,v_proj,out_proj"


class TrainingSettings(Group):
    """Training"""

    method: Literal["full", "lora"] = "full"
    """Train every weight, or low-rank adapters (default: lora when --rank is given, else full)."""
    rank: PositiveInt = 16
    """The rank of the LoRA."""
    lora_alpha: PositiveFloat | None = None
    """The LoRA is scaled by alpha / rank (default: the rank)."""
    lora_dropout: Fraction = 0.0
    """Dropout on the LoRA's input."""
    lora_layers: str | None = None
    """The denoiser's layers to adapt, as comma-separated endings of their names, such as attn.to_q,attn.to_k."""
    train_text_encoder: bool = False
    """Train the CLIP text encoders too."""

    max_train_steps: PositiveInt = 500
    """How many updates to make (default: by family)."""
    num_train_epochs: PositiveInt | None = None
    """Passes over the photos, when --max_train_steps is not given."""
    train_batch_size: PositiveInt = 1
    """Photos for each rank in one forward pass. Prior preservation adds a class image to each (default: 1, or with
    --global_batch_size as many as a UNet has room for)."""
    gradient_accumulation_steps: PositiveInt = 1
    """Forward passes for each update."""
    global_batch_size: PositiveInt | None = None
    """Photos in one update over all ranks. Sets the accumulation, and so holds the batch when the ranks change."""
    sample_batch_size: PositiveInt = 1
    """Pictures that each rank draws, or measures a loss on, at once (default: 1, or up to 4 for a UNet with room)."""
    seed: NonNegativeInt = 0
    """Decides the order of photos, crops, noise, LoRA initialisation and previews."""

    learning_rate: NonNegativeFloat = 1e-4
    """The denoiser's peak rate (default: by family and method)."""
    text_encoder_lr: NonNegativeFloat | None = None
    """The text encoders' peak rate (default: the denoiser's)."""
    scale_lr: bool = False
    """Multiply the rates by the global batch size."""
    lr_scheduler: Schedule = "constant"
    """The shape of the rate over time."""
    lr_warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from 0. The constant schedule has no warm-up."""
    lr_num_cycles: PositiveInt = 1
    """Restarts of cosine_with_restarts."""
    lr_power: PositiveFloat = 1.0
    """The power of the polynomial schedule."""

    optimizer: Literal["adamw", "adafactor", "prodigy"] = "adamw"
    """The update rule. Adafactor keeps almost no state. Prodigy finds its own rate, and needs --zero_stage 0."""
    adam_beta1: Fraction = 0.9
    """Decay of the gradient's running mean."""
    adam_beta2: Fraction = 0.999
    """Decay of the squared gradient's running mean."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    adam_weight_decay: NonNegativeFloat = 1e-2
    """The denoiser's weight decay (default: by family)."""
    adam_weight_decay_text_encoder: NonNegativeFloat | None = None
    """The text encoders' weight decay (default: the denoiser's)."""
    prodigy_beta3: Fraction | None = None
    """Decay of Prodigy's estimate of the rate (default: the square root of beta2)."""
    prodigy_decouple: bool = True
    """Decay Prodigy's weights as AdamW does."""
    prodigy_use_bias_correction: bool = True
    """Give Prodigy Adam's bias correction."""
    prodigy_safeguard_warmup: bool = True
    """Keep a warm-up from inflating Prodigy's estimate."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    use_ema: bool = False
    """Keep a moving average of the trained weights, and export that."""
    ema_decay: Fraction = 0.99
    """How much of the average each step keeps. Early steps keep less."""

    def adapted_layers(self, *, is_denoiser: bool) -> list[str]:
        layers = self.lora_layers if is_denoiser else TEXT_ENCODER_LAYERS
        return [layer.strip() for layer in (layers or "").split(",") if layer.strip()]

    @model_validator(mode="before")
    @classmethod
    def _a_rank_means_lora(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"method": "lora"} | values if "rank" in values else values
