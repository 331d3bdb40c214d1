"""The model families: one file each, saying how it encodes photos and prompts and how its denoiser is called."""

from ..config import Settings
from ..models import Model
from .base import Family
from .flux import Flux
from .objectives import Objective, Tensors
from .sd import StableDiffusion

__all__ = ["Family", "Objective", "Tensors", "family_for"]

FAMILIES: dict[str, type[Family]] = {
    "flux": Flux,
    "sd": StableDiffusion,
}


def family_for(model: Model, settings: Settings) -> Family:
    return FAMILIES[model.family](model, settings)
