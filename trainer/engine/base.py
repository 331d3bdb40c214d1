"""What the training loop asks of an engine, and the part of it that is the same with and without DeepSpeed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..base.seeds import derive_seed
from ..families.model import DTYPES
from ..job import Job
from .exchange import exchanged
from .fp8 import Fp8Linear
from .optimizers import Optimizer
from .packs import Pack, Partition
from .quantised import Encoded
from .state import EMA, READERS, WEIGHT, Scalars, Shard, Weights, fill
from .streaming import pinned_zeros
from .units import Assembly, Resident, Unit
from .world import World


@dataclass(frozen=True)
class MicroBatch:
    tensors: Mapping[str, Tensor]
    seed: int
    """For dropout."""


class Engine(ABC):
    """Holds the weights and optimizer state of the assembly, and trains it."""

    def __init__(
        self, job: Job, world: World, assembly: Assembly, optimizer: Optimizer, masters: list[Partition]
    ) -> None:
        self.settings = job.settings
        self.world = world
        self._codec = job.layout.frozen_codec
        self.assembly = assembly
        self.optimizer = optimizer
        self.masters = masters
        self.fp8_layers: list[Fp8Linear] = []
        self._averages = [torch.zeros_like(m.weights, dtype=torch.float32) for m in masters if job.settings.use_ema]

    def load_frozen(self, weights: Weights, resident: Resident) -> None:
        """Read those that are not `resident` yet, and add them. A rank reads only the elements that it holds."""
        missing = [(flat, pack) for flat, pack in self.assembly.flats("frozen") if pack.names not in resident]
        fill(_weight_shards(self._held(flat, pack) for flat, pack in missing), weights)
        resident |= {pack.names: flat.detach() for flat, pack in missing}
        for unit in self.assembly.units:
            if unit.matrices and (pack := unit.packs.get(unit.matrices)):
                key = (self._codec, bool(unit.streamer), pack.names)
                if key not in resident:
                    resident[key] = self._load_matrices(unit, pack, weights)
                unit.encoded = resident[key]
        with ThreadPoolExecutor(READERS) as readers:
            list(readers.map(lambda layer: layer.load(weights, self.world.device, resident), self.fp8_layers))

    def _load_matrices(self, unit: Unit, pack: Pack, weights: Weights) -> Encoded:
        dtype, device = DTYPES[self.settings.mixed_precision], self.world.device
        if unit.matrices == "streamed":
            flat = pinned_zeros((pack.numel,), dtype, device)
            fill(_weight_shards([Partition(flat, pack.spans)]), weights)
            return (flat,)
        encoded = unit.codec.load(pack, weights, dtype, device)
        if not unit.streamer:
            return encoded
        return tuple(pinned_zeros(each.shape, each.dtype, device).copy_(each) for each in encoded)

    def load_trained(self, weights: Weights) -> None:
        fill(_weight_shards(self.masters), weights)
        for average, master in zip(self._averages, self.masters, strict=False):
            average.copy_(master.weights.detach())
        self._publish()

    def step(self, step: int, batches: Sequence[MicroBatch], rates: Mapping[str, float]) -> Tensor:
        """Make one update, or none if the gradient is not finite.

        Returns the losses averaged over the global batch, then the gradient's norm, still on the device.
        """
        for group in self.optimizer.torch_optimizer.param_groups:
            group["lr"] = rates[group["component"]]
        losses = []
        for index, batch in enumerate(batches):
            self._seed(batch.seed)
            losses.append(self._backward(batch.tensors, last=index == len(batches) - 1))
        self._seed(derive_seed(self.settings.seed, "rounding", step))  # replicas must round alike
        norm = self._update()
        decay = min(self.settings.ema_decay, (1 + step) / (10 + step))
        for average, master in zip(self._averages, self.masters, strict=False):
            average.lerp_(master.weights.detach().float(), 1 - decay)

        mean = torch.stack(losses).mean(0) / self.world.size
        if self.world.size > 1:
            dist.all_reduce(mean)
        return torch.cat([mean, norm.to(mean).reshape(1)])

    @contextmanager
    def as_exported(self) -> Iterator[None]:
        """The model computes with the moving average meanwhile, if there is one. Collective.

        After an error, which other ranks may not share, the state is fit to be saved but not to be trained on.
        """
        if not self._averages:
            yield
            return
        with ExitStack() as stack:
            for average, master in zip(self._averages, self.masters, strict=True):
                stack.enter_context(exchanged(master.weights.detach(), average))
            self._publish()
            yield
        self._publish()

    def shards(self) -> list[Shard]:
        shards = [*_weight_shards(self.masters), *self.optimizer.shards()]
        for average, master in zip(self._averages, self.masters, strict=False):
            shards += master.shards(EMA, average)
        return shards

    def scalars(self) -> Scalars:
        return self.optimizer.scalars() | (self._loss_scale() if self.settings.mixed_precision == "fp16" else {})

    def resume(self, scalars: Scalars) -> None:
        self.optimizer.resume(scalars)
        if self.settings.mixed_precision == "fp16" and "loss_scale" in scalars:
            self._set_loss_scale(scalars["loss_scale"], int(scalars["steps_at_loss_scale"]))
        self._publish()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the trained parameters, in the same order on every rank."""
        return {span.name: span.shape for _, pack in self.assembly.flats("trained") for span in pack.spans}

    def gatherer(self, slot: str) -> Callable[[str], Tensor]:
        """A collective that brings one whole trained parameter to rank 0. Its result elsewhere is meaningless."""
        shapes = self.shapes()
        owned = {shard.name: shard for shard in self.shards() if shard.slot == slot and shard.owned}

        def gather(name: str) -> Tensor:
            whole = torch.zeros(shapes[name], device=self.world.device)
            if shard := owned.get(name):
                whole.view(-1)[shard.start : shard.stop] = shard.values.to(whole.device)  # or the host would convert
            if self.world.size > 1:
                dist.reduce(whole, dst=0)
            return whole

        return gather

    def _seed(self, seed: int) -> None:
        device = self.world.device
        generator: Any = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(seed)

    def _held(self, flat: Any, pack: Pack) -> Partition:
        """This rank's part of a frozen flat parameter."""
        return Partition(flat, pack.spans)

    @abstractmethod
    def _backward(self, batch: Mapping[str, Tensor], last: bool) -> Tensor:
        """Add the gradient of one micro-batch's first loss to this update's, and return all its losses."""

    @abstractmethod
    def _update(self) -> Tensor:
        """Average, clip and apply the gradient. Returns its norm."""

    @abstractmethod
    def _publish(self) -> None:
        """Make the weights that the model computes with equal the master weights."""

    def _loss_scale(self) -> Scalars:
        """Only an engine that trains in fp16 has one."""
        return {}

    def _set_loss_scale(self, scale: float, steps: int) -> None: ...  # noqa: B027


def _weight_shards(partitions: Iterable[Partition]) -> list[Shard]:
    return [shard for partition in partitions for shard in partition.shards(WEIGHT, partition.weights)]
