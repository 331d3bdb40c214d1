"""From a position in the run to this rank's tensors. Nothing here depends on what was drawn before."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from ..base.seeds import derive_seed
from ..data import Dataset, Example, View, photo_cache
from ..engine.base import MicroBatch
from ..families.model import Family, Tensors
from ..job import Job
from ..models.loading import load_component
from .cache import Cache, require_finite
from .eviction import hold
from .runtime import Runtime, version_of
from .text import Prompts

Sample = tuple[Example, ...]
"""A photo and, with prior preservation, a class image."""


class Batches:
    def __init__(self, job: Job, family: Family, runtime: Runtime, dataset: Dataset, prompts: Prompts) -> None:
        self._job, self._family, self._runtime, self._dataset, self._prompts = job, family, runtime, dataset, prompts
        self.held_out = dataset.held_out
        self._folder = photo_cache(job.settings, job.cache_dir) / "latents"
        self._latents = Cache(self._folder, version_of(job.model, "vae"), family.vae_dtype)
        self._held: set[str] = set()

    def encode(self, positions: Iterable[int]) -> None:
        """Cache the latents of every crop that the updates at these positions see, and the held-out. Collective."""
        samples = (sample for first in positions for sample in self._dataset.batch(first, self._job.global_batch_size))
        self._encode(chain(samples, [tuple(self.held_out)]))

    def at(self, first: int) -> list[MicroBatch]:
        """This rank's part of the update that begins with the run's sample number `first`."""
        settings = self._job.settings
        samples = self._dataset.batch(first, self._job.global_batch_size)
        size, world = settings.train_batch_size, self._runtime.world
        return [
            MicroBatch(
                self._collate(samples[start : start + size], "noise", first + start),
                derive_seed(settings.seed, "dropout", first + start),
            )
            for start in range(world.rank * size, len(samples), world.size * size)
        ]

    def first_sample(self) -> Tensors:
        """Collective."""
        self._encode(samples := self._dataset.batch(0, 1))
        return self._collate(samples, "probe", 0)

    def probes(self, count: int) -> Iterator[Tensors]:
        """This rank's part of `count` photos whose noise is the same at every step. Collective."""
        examples = [self._dataset.batch(index, 1)[0][0] for index in range(count)]
        self._encode([tuple(examples)])
        seeds = (derive_seed(self._job.settings.seed, "probe", index, 0) for index in range(count))
        return self._divided(list(zip(examples, seeds, strict=True)))

    def held_out_probes(self, draws: int) -> Iterator[Tensors]:
        """The same for the held-out photos, each noised `draws` times. The run's seed has no say, so runs compare."""
        drawn = product(self.held_out, range(draws))
        return self._divided([(each, derive_seed(0, "held out", each.view.photo.digest, draw)) for each, draw in drawn])

    def _divided(self, seeded: Sequence[tuple[Example, int]]) -> Iterator[Tensors]:
        """Every rank gets as many as the others, as ZeRO-3 demands: the surplus ones weigh nothing."""
        world, is_one_shape = self._runtime.world, len({example.view.size for example, _ in seeded}) == 1
        at_once = self._job.settings.sample_batch_size if is_one_shape else 1
        mine = [turn + world.rank for turn in range(0, len(seeded), world.size)]
        for start in range(0, len(mine), at_once):
            indices = mine[start : start + at_once]
            probe = self._stack([seeded[index % len(seeded)] for index in indices])
            probe["weight"] *= torch.tensor(indices, device=world.device) < len(seeded)
            yield probe

    def _encode(self, samples: Iterable[Sample]) -> None:
        views = {example.view.key: example.view for sample in samples for example in sample}
        if self._runtime.world.is_node_leader and (new := views.keys() - self._held):
            self._held |= new
            weakref.finalize(self, hold(self._folder, list(map(self._latents.path, new))).close)
        if missing := self._latents.missing(dict(sorted(views.items())), self._runtime):  # a photo's crops together
            model, dtype = self._job.model, self._family.vae_dtype
            load = partial(load_component, model, "vae", dtype, self._runtime.world.device)
            vae = self._runtime.encoder("vae", (dtype, version_of(model, "vae")), load)
            self._latents.fill("Latents", missing, partial(_encode, self._family, vae), self._runtime, _Cut.of)
            del vae
            self._runtime.release_encoders()

    def _collate(self, samples: Sequence[Sample], purpose: str, first: int) -> Tensors:
        """All the photos, then all the class images."""
        seeded = [
            (example, derive_seed(self._job.settings.seed, purpose, index, role))
            for role, column in enumerate(zip(*samples, strict=True))
            for index, example in enumerate(column, first)
        ]
        return self._stack(seeded)

    def _stack(self, seeded: Sequence[tuple[Example, int]]) -> Tensors:
        rows = [self._noised(example, seed) for example, seed in seeded]
        batch = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
        batch |= self._prompts([example.prompt for example, _ in seeded], [example.view for example, _ in seeded])
        device = self._runtime.world.device
        if device.type == "cuda":  # only from pinned memory does a copy leave the host free to go on
            return {key: tensor.pin_memory().to(device, non_blocking=True) for key, tensor in batch.items()}
        return batch

    def _noised(self, example: Example, seed: int) -> Tensors:
        generator = torch.Generator().manual_seed(seed)
        cached = self._latents.get(example.view.key)
        latent = cached["mean"] + cached["std"] * torch.randn(cached["mean"].shape, generator=generator)
        row = self._family.objective.draw(latent, generator)
        row["weight"] = row["weight"] * example.weight
        row["geometry"] = torch.tensor(example.view.geometry)
        row["mask"] = cached["mask"]
        if "references" in cached:
            row["text/references"] = cached["references"]
        return row


class _Cut(NamedTuple):
    """A view's pictures."""

    view: View
    pixels: Image
    mask: Image | None
    references: list[Image]

    @classmethod
    def of(cls, view: View) -> "_Cut":
        return cls(view, view.pixels(), view.mask(), view.references())


def _encode(family: Family, vae: Any, cut: _Cut) -> Tensors:
    def encode(picture: Any) -> tuple[Tensor, Tensor]:
        pixels = _as_tensor(picture, vae.device).permute(2, 0, 1) * 2 - 1
        return family.encode_pixels(vae, pixels[None].contiguous())

    mean, std = encode(cut.pixels)
    mask = torch.ones(1, *mean.shape[-2:])
    if picture := cut.mask:
        mask = F.adaptive_avg_pool2d(_as_tensor(picture, mask.device)[None], (mask.shape[1], mask.shape[2]))
    problem = f"The VAE gives NaN or infinity for {cut.view.photo.path}, in {vae.dtype}. Name a sound one with"
    latent = {"mean": mean[0], "std": std[0], "mask": mask}
    if references := cut.references:  # pipelines take their mean, and draw nothing
        latent["references"] = torch.cat([encode(family.fit_reference(reference))[0] for reference in references])
    return require_finite(latent, f"{problem} --pretrained_vae_model_name_or_path, or try --mixed_precision no.")


def _as_tensor(picture: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(picture)).to(device) / 255
