import logging
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from ...errors import BadInput
from . import Group

log = logging.getLogger(__name__)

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
_SCHEME_OF = {"logit_mean": "logit_normal", "logit_std": "logit_normal", "mode_scale": "mode"}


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
        """Refuse the settings of the other objective, and point out those that would silently do nothing."""
        for name, families in _ONLY_FOR.items():
            if family not in families and self._changed(name):
                instead = "--snr_gamma" if family in _DIFFUSION else "--weighting_scheme"
                raise BadInput(
                    f"--{name} applies to {', '.join(families)} models, and this one is {family}. "
                    f"Leave it out; {instead} weights this model's noise levels."
                )
        for name, scheme in _SCHEME_OF.items():
            if self._changed(name) and self.weighting_scheme != scheme:
                log.warning("--%s has no effect without --weighting_scheme %s.", name, scheme)
        if self._changed("guidance_scale") and family != "flux":
            log.warning("Only FLUX.1 dev trains with --guidance_scale. For previews, use --validation_guidance_scale.")

    def _changed(self, name: str) -> bool:
        return getattr(self, name) != ObjectiveSettings.model_fields[name].default
