from pydantic import NonNegativeFloat, PositiveInt

from . import Group


class ObjectiveSettings(Group):
    """Loss and conditioning"""

    prior_loss_weight: NonNegativeFloat = 1.0
    """The weight of the class images' loss."""
    guidance_scale: float = 1.0
    """The guidance that a guidance-distilled model (FLUX.1 dev) is given in training."""
    max_sequence_length: PositiveInt = 512
    """How many tokens T5 reads (default: the model's own)."""
