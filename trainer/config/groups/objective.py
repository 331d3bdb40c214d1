from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from . import Group


class ObjectiveSettings(Group):
    """Loss and conditioning"""

    prior_loss_weight: NonNegativeFloat = 1.0
    """The weight of the class images' loss."""
    guidance_scale: float = 1.0
    """The guidance that a guidance-distilled model is given in training."""
    assistant_lora_name_or_path: str | None = None
    """A frozen LoRA that undoes a few-step model's distillation in training. Pictures and the export lack it."""
    max_sequence_length: Annotated[int, Field(ge=2, le=512)] = 512
    """How many tokens a text encoder other than CLIP reads (default: the model's own)."""

    noise_offset: NonNegativeFloat = 0.0
    """Add this much noise that is constant over each channel, to learn very dark and very bright pictures."""
    offset_noise: bool = False
    """Short for --noise_offset 0.1."""
    prediction_type: Literal["epsilon", "v_prediction"] | None = None
    """Diffusion models: what the base model predicts, if its files say otherwise (default: what they say)."""
    snr_gamma: PositiveFloat | None = None
    """Diffusion models: weight the loss by min-SNR, capped at this ratio. 5 is usual."""

    weighting_scheme: Literal["none", "logit_normal", "mode", "sigma_sqrt", "cosmap"] = "none"
    """Flow models: how noise levels are drawn (logit_normal, mode) or weighted (default: by family)."""
    logit_mean: float = 0.0
    """The mean of logit_normal. Higher means less noise."""
    logit_std: PositiveFloat = 1.0
    """The standard deviation of logit_normal."""
    mode_scale: Annotated[float, Field(ge=-1, le=1.75)] = 1.29  # beyond these the map is not monotonic
    """How strongly the mode scheme favours middle noise levels."""
    timestep_shift: PositiveFloat | None = None
    """Flow models: above 1 favours high noise, 1 is unshifted (default: the shift that the model samples with)."""
    precondition_outputs: bool = False
    """Flow models: measure the error in the denoised picture, not in the velocity (default: by family)."""
