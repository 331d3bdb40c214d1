"""What lasts as long as a worker: the process group, and what the last run loaded that the next can use.

Compiled blocks last too, in torch's own cache, which a new run's blocks hit if their classes and shapes are the same.
"""

import gc
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..base.console import duration
from ..base.errors import Stopped
from ..base.threads import Flag
from ..engine.base import Engine
from ..engine.build import build_engine
from ..engine.state import Scalars
from ..engine.units import Resident
from ..engine.world import World
from ..families.model import Family
from ..job import Job
from ..models import Model
from ..plan.reuse import engine_recipe, has_room_to_keep
from .lora import StartingWeights
from .model import TrainingModel

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class _Built:
    networks: TrainingModel
    engine: Engine
    first_scalars: Scalars


class Runtime:
    def __init__(self, world: World, nodes: int, stop: Flag, *, serves_many: bool = False) -> None:
        gc.freeze()  # or every full collection would walk the millions of objects that the imports made, for a second
        self.world, self.nodes, self.stop = world, nodes, stop
        self._serves_many, self._keeps = serves_many, False
        self._base: Hashable = None
        self._resident: Resident = {}
        self._recipe: object = None
        self._built: _Built | None = None
        self._encoders: dict[str, tuple[Hashable, Any]] = {}

    def begin_run(self, job: Job) -> None:
        """Free what the last run left, except what this one would load or build just as it is."""
        model, layout = job.model, job.layout
        files = [version_of(model, name) for name in (model.denoiser, *job.trained_text_encoders)]
        precision = job.settings.mixed_precision, layout.frozen_codec, layout.fp8_matmul
        base = (*files, *precision, job.settings.method, layout.zero_stage == 3, layout.streamed_blocks)
        self._keeps = self._serves_many and not layout.zero_stage and has_room_to_keep(job, self._gpu_bytes())
        recipe = (base, engine_recipe(job)) if self._keeps else None
        if base != self._base or not self._keeps:
            self._encoders = {}
        if base != self._base:
            self._base, self._resident = base, {}
        if recipe is None or recipe != self._recipe:
            self._recipe, self._built = recipe, None
        release_memory()

    def encoder(self, name: str, version: Hashable, load: Callable[[], T]) -> T:
        """A tokenizer, or a frozen text encoder or VAE on the device. It stays for later runs if there is room."""
        if not self._keeps:
            return load()
        if name not in self._encoders or self._encoders[name][0] != version:
            self._encoders.pop(name, None)
            self._encoders[name] = version, load()
        return self._encoders[name][1]

    def release_encoders(self) -> None:
        """Free the memory of those that are no longer in use, unless they stay."""
        if not self._keeps:
            release_memory()

    def load(self, job: Job, family: Family) -> tuple[TrainingModel, Engine]:
        """As they are before a first step. An engine that is used again keeps its CUDA graphs, and nothing else."""
        if built := self._built:
            built.engine.settings = job.settings
            for shard in built.engine.optimizer.shards():
                shard.values.zero_()
            built.engine.resume(built.first_scalars)
            built.engine.load_trained(StartingWeights(job, built.engine.shapes(), with_lora=False))
            return built.networks, built.engine
        networks = TrainingModel(job, family)
        engine = self.load_engine(job, networks)
        self._built = _Built(networks, engine, engine.scalars()) if self._keeps else None
        return networks, engine

    def load_engine(self, job: Job, networks: TrainingModel) -> Engine:
        began = time.monotonic()
        resident = {} if job.layout.zero_stage == 3 else self._resident  # DeepSpeed's shards go with its engine
        engine = build_engine(job, self.world, networks.family, networks.components, networks.losses, resident)
        weights = StartingWeights(job, engine.shapes(), with_lora=False)
        engine.load_frozen(weights, resident)
        engine.load_trained(weights)
        log.info("Loaded the base model in %s", duration(time.monotonic() - began))
        return engine

    def _gpu_bytes(self) -> float:
        device = self.world.device
        return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else float("inf")

    def check_stop(self) -> None:
        """Raise on every rank if any was told to stop. Collective."""
        if self.world.any(self.stop.is_set())[0]:
            raise Stopped("Stopped before training went any further. Run the same command again to continue.")

    def chunks(self, items: Sequence[T], each: int = 1) -> Iterator[Sequence[T]]:
        """`items`, in chunks of `each` for every rank, until a stop. Collective."""
        size = each * self.world.size
        for start in range(0, len(items), size):
            self.check_stop()
            yield items[start : start + size]

    def spread(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """Given the files that this rank made, those that it must write for every node to have all. Collective."""
        if self.nodes == 1:
            return files
        everyones = {name: content for made in self.world.gather(files) for name, content in made.items()}
        return everyones if self.world.is_node_leader else {}


def version_of(model: Model, component: str) -> tuple[object, ...]:
    """Changes with any byte of a component, and not with the path to it."""
    times = [stamp[1:] for stamp in model.stamps(component)]
    return model.fingerprint(component), model.description_digest(component), *times


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
