"""The model families: one file each, saying how it encodes photos and prompts and how its denoiser is called."""

from ..config import Settings
from ..models import Model
from .base import Family
from .flux import Flux
from .flux2 import Flux2Klein
from .objectives import Objective, Tensors
from .sd import StableDiffusion
from .sd3 import StableDiffusion3
from .sdxl import StableDiffusionXL

__all__ = ["Family", "Objective", "Tensors", "family_for"]

FAMILIES: dict[str, type[Family]] = {
    "flux": Flux,
    "flux2": Flux2Klein,
    "sd": StableDiffusion,
    "sd3": StableDiffusion3,
    "sdxl": StableDiffusionXL,
}


def family_for(model: Model, settings: Settings) -> Family:
    return FAMILIES[model.family](model, settings)
