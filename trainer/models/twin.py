"""The few-step twin of a base model, on which a LoRA is previewed."""

from pathlib import Path

from ..base.errors import BadInput
from .model import Model
from .opening import Opener


def open_twin(location: str, base: Model, cache_dir: Path, *, weights: bool) -> Model:
    twin = Opener(cache_dir, weights=weights, extras=False).open(location)
    if twin.family != base.family or _shapes(twin) != _shapes(base):
        raise BadInput(f"{location} is no twin of {base.source}: their {base.denoiser}s have different layers.")
    if not twin.spec.is_distilled(twin):
        raise BadInput(f"{location} is not a distilled model. Name the Turbo, or preview on the base model.")
    return twin


def _shapes(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: info.shape for name, info in model.tensors(model.denoiser).items()}
