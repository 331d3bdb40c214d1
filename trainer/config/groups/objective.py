from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from ...errors import BadInput
from . import Group

_DIFFUSION = ("sd", "sdxl")
_FLOW = ("sd3", "flux", "flux2")
_ONLY_FOR = {
    "snr_gamma": _DIFFUSION,
    "weighting_scheme": _FLOW,
    "logit_mean": _FLOW,
    "logit_std": _FLOW,
    "mode_scale": _FLOW,
    "timestep_shift": _FLOW,
    "precondition_outputs": _FLOW,
}


class ObjectiveSettings(Group):
    """Loss and conditioning"""

    prior_loss_weight: NonNegativeFloat = 1.0
    """The weight of the class images' loss."""
    guidance_scale: float = 1.0
    """The guidance that a guidance-distilled model (FLUX.1 dev) is given in training."""
    max_sequence_length: Annotated[int, Field(ge=2, le=512)] = 512
    """How many tokens T5 or Qwen reads (default: the model's own)."""

    noise_offset: NonNegativeFloat = 0.0
    """Add this much noise that is constant over each channel, to learn very dark and very bright pictures."""
    offset_noise: bool = False
    """Short for --noise_offset 0.1."""
    snr_gamma: PositiveFloat | None = None
    """SD and SDXL: weight the loss by min-SNR, capped at this ratio. 5 is usual."""

    weighting_scheme: Literal["none", "logit_normal", "mode", "sigma_sqrt", "cosmap"] = "none"
    """Flux and SD3: how noise levels are drawn (logit_normal, mode) or weighted (default: by family)."""
    logit_mean: float = 0.0
    """The mean of logit_normal. Higher means less noise."""
    logit_std: PositiveFloat = 1.0
    """The standard deviation of logit_normal."""
    mode_scale: Annotated[float, Field(ge=-1, le=1.75)] = 1.29  # beyond these the map is not monotonic
    """How strongly the mode scheme favours middle noise levels."""
    timestep_shift: PositiveFloat | None = None
    """Flux and SD3: above 1 favours high noise, 1 is unshifted (default: the shift that the model samples with)."""
    precondition_outputs: bool = False
    """Flux and SD3: measure the error in the denoised picture, not in the velocity (default: on for SD3)."""

    def check_objective(self, family: str) -> None:
        """Refuse a setting that this family's loss would silently ignore."""
        for name, families in _ONLY_FOR.items():
            if family not in families and getattr(self, name) != ObjectiveSettings.model_fields[name].default:
                instead = "--snr_gamma" if family in _DIFFUSION else "--weighting_scheme"
                raise BadInput(
                    f"--{name} applies to {', '.join(families)} models, and this one is {family}. "
                    f"Leave it out; {instead} weights this model's noise levels."
                )
