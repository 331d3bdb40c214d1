"""Prompts, ready for the step: what the frozen text encoders make of them, and tokens for the ones that train."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..engine.state import WEIGHT, Shard, fill
from ..families.model import Family, Tensors
from ..families.spec import tokenizer_of
from ..job import Job
from ..models import Model
from ..models.loading import build_empty, load_component
from ..models.weights import BaseWeights
from .cache import Cache, require_finite
from .runtime import Runtime, release_memory, version_of


class Prompts:
    def __init__(self, job: Job, family: Family, runtime: Runtime, prompts: Iterable[str]) -> None:
        """Encode all that the run will need, with one encoder at a time on the GPU and none afterwards. Collective."""
        model, device = job.model, runtime.world.device
        wanted = {prompt: prompt for prompt in prompts}
        self._family, self._caches = family, []
        for name in model.text_encoders:
            trains = name in job.trained_text_encoders
            recipe = (model.family, name, family.dtype, job.settings.max_sequence_length, trains)
            cache = Cache(
                job.cache_dir / "text", *recipe, *(version_of(model, each) for each in (name, tokenizer_of(name)))
            )
            self._caches.append(cache)
            if missing := cache.missing(wanted, runtime):
                tokenizer = load_component(model, tokenizer_of(name), family.dtype, device)
                is_needed = not trains and runtime.world.rank < len(missing)  # the other ranks get no prompt
                encoder = load_encoder(model, name, family.dtype, device, family.used_part) if is_needed else None
                cache.fill(f"Prompts ({name})", missing, partial(_encode, family, name, tokenizer, encoder), runtime)
                del encoder
                release_memory()

    def __call__(self, prompts: Sequence[str]) -> Tensors:
        rows = [{key: value for cache in self._caches for key, value in cache.get(each).items()} for each in prompts]
        return self._family.collate(rows)


def load_encoder(
    model: Model, name: str, dtype: torch.dtype, device: torch.device, part: Callable[[Any], Any] = lambda whole: whole
) -> Any:
    """Straight to the device. transformers would hold all of it on the host, once for each of a node's ranks."""
    encoder: Any = build_empty(model, name)
    in_fp32 = set(encoder._keep_in_fp32_modules or ()) if dtype == torch.float16 else set()  # T5's overflow in fp16
    used, shards = part(encoder), []
    prefix = next(path for path, module in encoder.named_modules() if module is used)
    for key, parameter in used.named_parameters(prefix):
        values = torch.empty_like(
            parameter, dtype=torch.float32 if in_fp32 & set(key.split(".")) else dtype, device=device
        )
        shards.append(Shard(f"{name}.{key}", WEIGHT, tuple(values.shape), 0, values.view(-1)))
        torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))  # tied weights stay tied
    fill(shards, BaseWeights(model))
    return used.to(device).eval()


def _encode(family: Family, name: str, tokenizer: Any, encoder: Any, prompt: str) -> Tensors:
    tokens = family.tokenize(name, tokenizer, [prompt])
    if encoder is None:
        return {f"{name}/{key}": value[0] for key, value in tokens.items()}
    features = family.encode_text(name, encoder, {key: value.to(encoder.device) for key, value in tokens.items()})
    advice = "Check that its files are intact, and use --mixed_precision bf16 in place of fp16."
    require_finite(features, f"The {name} gives NaN or infinity for the prompt {prompt!r}. {advice}")
    return {f"text/{key}": value[0] for key, value in features.items()}
