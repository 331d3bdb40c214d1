"""Previews on the base model's few-step twin, whose weights take the frozen ones' place meanwhile."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from ..engine.base import Engine
from ..job import Job
from ..models import Model
from ..models.twin import open_twin
from ..models.weights import BaseWeights
from .model import TrainingModel
from .runtime import Runtime
from .sampling import Request, Sampler
from .text import Prompts


class TwinSampler(Sampler):
    def __init__(self, job: Job, runtime: Runtime, networks: TrainingModel, engine: Engine, prompts: Prompts) -> None:
        """Collective."""
        fetch = partial(open_twin, str(job.settings.preview_model_name_or_path), job.model, job.cache_dir, weights=True)
        runtime.world.on_every_rank(lambda: runtime.world.is_node_leader and fetch())  # one download for each node
        twin = fetch()
        defaults = twin.defaults("lora")
        fast = {name: defaults[name] for name in ("num_inference_steps", "validation_guidance_scale")}
        on_twin = job.model_copy(update={"model": twin, "settings": job.settings.replace(**fast)})
        super().__init__(on_twin, runtime, networks, engine, prompts)
        self._base, self._twin, self._engine = job.model, twin, engine

    def generate(self, requests: Sequence[Request]) -> list[Image]:
        try:
            _overwrite_frozen(self._engine, self._twin)
            return super().generate(requests)
        finally:
            _overwrite_frozen(self._engine, self._base)


def _overwrite_frozen(engine: Engine, model: Model) -> None:
    """In place and a block at a time: it takes no more memory, and CUDA graphs keep their addresses."""
    torch.get_device_module(engine.world.device).synchronize()  # weights may still be on their way from the host
    engine.load_frozen(BaseWeights(model), _Overwriting(engine))
    engine.resume(engine.scalars())  # so that ZeRO-3 drops what it had gathered


class _Overwriting(dict[Any, Any]):
    """Takes the matrices that an engine has encoded anew, and copies them into those that it held."""

    def __init__(self, engine: Engine) -> None:
        units = engine.assembly.units
        self._held: dict[Any, Any] = {
            unit.packs[unit.matrices].names: unit.encoded for unit in units if unit.matrices and unit.encoded
        }
        self._held |= {layer.name: (layer.codes, layer.transposed, layer.scales) for layer in engine.fp8_layers}

    def __setitem__(self, key: Any, fresh: tuple[Tensor, ...]) -> None:
        held = self._held[key if isinstance(key, str) else key[-1]]
        # A new tuple, so that a streamer does not take its earlier copy for this block.
        super().__setitem__(key, tuple(old.copy_(new) for old, new in zip(held, fresh, strict=True)))
