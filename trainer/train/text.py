"""Prompts, ready for the step: what the frozen text encoders make of them, and tokens for the ones that train."""

import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

import torch

from ..base.console import progress
from ..base.memory import free_memory
from ..base.storage.scratch import human_size
from ..data import View, photo_cache
from ..families.model import Family, Tensors
from ..job import Job
from ..models.loading import load_component
from .cache import IN_MEMORY, Cache, _serialise, require_finite
from .encoder_input import EncoderInput, of_edits
from .encoders import Encoder
from .eviction import hold
from .runtime import Runtime, version_of

log = logging.getLogger(__name__)

BESIDE_WEIGHTS = 2**29
"""Bytes that one prompt takes on its way through an encoder, with every layer's answer. Mistral's are 160 MB."""
MOST_AT_ONCE = 64
MEMORY = 2**28
"""Bytes of each encoder's prompts that a rank keeps in memory. The rest come from the page cache, which ranks share."""


class Prompts:
    def __init__(self, job: Job, family: Family, runtime: Runtime, prompts: Iterable[str]) -> None:
        """Encode all that the run will need, with one encoder at a time on the GPU and none afterwards. Collective."""
        model, sees = job.model, family.sees_references
        wanted = {each.key: each for each in (of_edits(job) if sees else map(EncoderInput, prompts))}
        folder = (photo_cache(job.settings, job.cache_dir) if sees else job.cache_dir) / "text"
        self._job, self._family, self._caches = job, family, []
        for name in model.text_encoders:
            trains = name in job.trained_text_encoders
            recipe = (model.family, name, family.dtype, job.settings.max_sequence_length, trains)
            versions = (version_of(model, each) for each in (name, family.spec.tokenizer_of(name)))
            self._caches.append(PromptCache(folder, *recipe, *versions))
        if runtime.world.is_node_leader:
            weakref.finalize(self, hold(folder, [each.path(key) for each in self._caches for key in wanted]).close)
        for name, cache in zip(model.text_encoders, self._caches, strict=True):
            if missing := cache.missing(wanted, runtime):
                _fill(cache, missing, job, name, family, runtime)
                runtime.release_encoders()
            cache.bound(wanted)

    def __call__(self, prompts: Sequence[str], views: Sequence[View] = ()) -> Tensors:
        """As they are shown with these photos, or else in a preview."""
        job, keys = self._job, prompts
        if self._family.sees_references:
            shown = [(view.photo.references, view.flip) for view in views] or repeat((job.preview_references, False))
            keys = [EncoderInput.of_edit(prompt, *each, job).key for prompt, each in zip(prompts, shown, strict=False)]
        rows = [{name: value for cache in self._caches for name, value in cache.get(key).items()} for key in keys]
        return self._family.collate(rows)


class PromptCache(Cache):
    def bound(self, keys: Iterable[str]) -> None:
        """Keep as many in memory as `MEMORY` holds of the largest of these."""
        largest = max(self.path(key).stat().st_size for key in keys)
        self.get = lru_cache(min(IN_MEMORY, MEMORY // largest))(self._read)

    def fill_by_node(
        self,
        label: str,
        items: Mapping[str, Any],
        compute: Callable[[list[Any]], list[Tensors]],
        at_once: int,
        runtime: Runtime,
    ) -> None:
        """Like `fill`, but only one rank of each node computes, and that many items at once. Collective."""
        world, keys = runtime.world, list(items)
        leaders = [rank for rank, leads in enumerate(world.gather(world.is_node_leader)) if leads]
        with progress(label, len(keys), unit="item") as meter, torch.no_grad():
            for start in range(0, len(keys), at_once * len(leaders)):
                runtime.check_stop()
                chunk = keys[start : start + at_once * len(leaders)]
                mine = chunk[leaders.index(world.rank) :: len(leaders)] if world.is_node_leader else []
                made = list(zip(mine, compute([items[key] for key in mine]) if mine else [], strict=True))
                for turn, _ in enumerate(chunk[:: len(leaders)]):  # one at a time, since every rank receives them
                    self._write(runtime.spread({key: _serialise(entry) for key, entry in made[turn : turn + 1]}))
                meter.advance(len(chunk))
                self._require_room(label, keys, range(start, start + len(chunk)), runtime)
        world.barrier()


def _fill(
    cache: PromptCache, prompts: dict[str, EncoderInput], job: Job, name: str, family: Family, runtime: Runtime
) -> None:
    world, label = runtime.world, f"Prompts ({name})"
    reader = family.spec.tokenizer_of(name)
    version = job.model.path, version_of(job.model, reader)
    tokenizer = runtime.encoder(reader, version, partial(load_component, job.model, reader))
    if name in job.trained_text_encoders:
        cache.fill(label, prompts, partial(_tokens, family, name, tokenizer), runtime)
        return
    build = partial(Encoder, job.model, name, family.dtype, world.device, family.used_part)
    encoder = runtime.encoder(name, (job.model.family, family.dtype, version_of(job.model, name)), build)
    encode = partial(_encode, family, name, tokenizer, encoder.module, world.device)
    room = min(world.gather(room_on(world.device)))
    if (size := max(world.gather(encoder.unread))) and size + 2 * BESIDE_WEIGHTS > room:
        log.info("The %s takes %s, which does not fit, so it is read a layer at a time.", name, human_size(size))
        at_once = min(max(1, room // 2 // BESIDE_WEIGHTS), MOST_AT_ONCE)
        cache.fill_by_node(label, prompts, partial(encoder.layer_by_layer, encode), at_once, runtime)
        return
    if world.rank < len(prompts):  # the other ranks get no prompt
        encoder.whole()
    cache.fill(label, prompts, encode, runtime)


def room_on(device: torch.device) -> int:
    """The bytes that this rank may still take, within `--gpu_memory`."""
    if device.type != "cuda":
        return free_memory()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def _tokens(family: Family, name: str, tokenizer: Any, text: EncoderInput) -> Tensors:
    return {f"{name}/{key}": value[0] for key, value in family.tokenize(name, tokenizer, [text.prompt]).items()}


def _encode(
    family: Family, name: str, tokenizer: Any, encoder: Any, device: torch.device, text: EncoderInput
) -> Tensors:
    tokens = family.tokenize_edit(name, tokenizer, text.prompt, [view.pixels() for view in text.references])
    features = family.encode_text(name, encoder, {key: value.to(device) for key, value in tokens.items()})
    advice = "Check that its files are intact, and use --mixed_precision bf16 in place of fp16."
    require_finite(features, f"The {name} gives NaN or infinity for the prompt {text.prompt!r}. {advice}")
    return {f"text/{key}": value[0] for key, value in features.items()}
