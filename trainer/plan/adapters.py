"""What a LoRA adds to a network, from the shapes of that network's tensors."""

import math
import re
from collections import Counter

from ..base.errors import BadInput
from ..config import Settings
from ..families.spec import OF_THE_TIME, Shapes
from ..models import Model

KEPT_BY_DROPOUT = 1.5
"""For each value that enters an adapter: its own copy, and a byte of the mask."""
KEPT_BY_MODULATION = 2
"""For each value that enters a block: what a scale and a gate multiply, once those have gradients."""


def adapter_size(shapes: Shapes, settings: Settings, is_denoiser: bool) -> int:
    layers = _layers(shapes)
    endings = settings.adapted_layers(is_denoiser=is_denoiser)
    if is_denoiser and not endings:
        raise BadInput("--lora_layers names no layer. Leave it out for the family's usual ones.")
    if is_denoiser and (unknown := [ending for ending in endings if not _ending_in([ending], layers)]):
        known = Counter(re.split(r"(?:blocks|resnets)\.\d+\.", name)[-1] for name in layers)
        examples = ", ".join(name for name, _ in known.most_common(12))
        raise BadInput(f"--lora_layers: no layer's name ends in {unknown[0]!r}. This model has: {examples}.")
    return sum(settings.rank * (shape[0] + math.prod(shape[1:])) for shape in _ending_in(endings, layers).values())


def saved_beyond_the_usual(model: Model, shapes: Shapes, settings: Settings, pixels: int, text_tokens: int) -> float:
    """The values that a picture saves for more layers than the family's usual ones, and for dropout. At most."""
    spec, adapted = model.spec, _ending_in(settings.adapted_layers(is_denoiser=True), _layers(shapes))
    more = adapted.keys() - _ending_in(spec.defaults["lora_layers"].split(","), adapted).keys()
    inputs = {name: shape[1] * spec.tokens_into(model, name, pixels, text_tokens) for name, shape in adapted.items()}
    saved = KEPT_BY_DROPOUT * sum(inputs.values()) if settings.lora_dropout else sum(inputs[name] for name in more)
    if model.denoiser != "unet" and any(re.search(OF_THE_TIME, name) for name in more):
        config = model.config(model.denoiser)
        single = config.get("num_single_layers", 0)
        modulations = 2 - single / (single + config.get("num_layers", 1))  # a single-stream block has one
        saved += KEPT_BY_MODULATION * modulations * spec.activations(model, pixels, text_tokens, frozen=True)[1]
    return saved


def _layers(shapes: Shapes) -> Shapes:
    return {f".{key.removesuffix('.weight')}": shape for key, shape in shapes.items() if len(shape) in (2, 4)}


def _ending_in(endings: list[str], layers: Shapes) -> Shapes:
    """Names match as in peft: whole, or by their last parts."""
    suffixes = tuple(f".{ending}" for ending in endings)
    return {name: shape for name, shape in layers.items() if name.endswith(suffixes)}
