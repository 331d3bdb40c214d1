"""Units: the pieces in which a model is stored, sharded, recomputed and compiled.

Each repeated block is a unit, and so is the rest of its model. A unit keeps the parameters in flat tensors and lends
them to the block for the length of one call. DeepSpeed is shown only the units, so it gathers and reduces once per
block; pipelines are shown diffusers' model, which they call as usual.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .packs import Pack
from .quantised import Codec, Encoded
from .recompute import recomputed
from .streaming import Streamer, pinned_zeros

Resident = dict[Hashable, Any]
"""Frozen weights that are on the device already, by the names of the parameters that they hold."""


@dataclass(frozen=True)
class ParameterRef:
    """Where a module looks for one of its parameters."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def parameter(self) -> Any:
        return self.module._parameters[self.attribute]

    def set(self, tensor: Any) -> None:
        self.module._parameters[self.attribute] = tensor


@dataclass(frozen=True)
class Storage:
    """How the units' flat tensors are made."""

    device: torch.device
    dtype: torch.dtype
    codec: Codec | None
    """For the blocks' frozen matrices."""
    ranks: int
    resident: Resident
    streamers: Mapping[nn.Module, Streamer] = field(default_factory=dict)
    """For the blocks that lie in host memory."""


class Unit(nn.Module):
    def __init__(
        self, component: str, block: nn.Module, refs: Sequence[ParameterRef], storage: Storage, codec: Codec | None
    ) -> None:
        super().__init__()
        self.component = component
        self.recompute = False
        self.draws_random_numbers = any(isinstance(m, nn.Dropout) and m.p for m in block.modules())
        self.regathered = False
        """Whether ZeRO-3 frees the flat tensors after the forward pass and gathers them anew for the backward pass."""
        self.plain_forward: Callable[..., Any] = block.forward
        self.training_forward = self.inference_forward = self.plain_forward

        self.packs: dict[str, Pack] = {}
        self._refs: dict[str, list[ParameterRef]] = {}
        self.streamer = storage.streamers.get(block)
        self.matrices = "quantised" if codec else "streamed" if self.streamer else None
        """The role of the frozen matrices, if they are stored apart from the other frozen weights."""
        for ref in refs:
            # Norms and biases are few, and sensitive. A table of them has two dimensions, but is no layer's weight.
            apart = self.matrices if ref.parameter.ndim > 1 and ref.attribute == "weight" else None
            role = "trained" if ref.parameter.requires_grad else apart or "frozen"
            self._refs.setdefault(role, []).append(ref)
        self.encoded: Encoded = ()
        """The pack of `matrices`, once it is loaded. Or all of a streamed block that is trained whole."""
        self.lend: Callable[[], Tensor] | None = None
        """An engine's own way to the trained weights."""
        for role, chosen in sorted(self._refs.items(), reverse=True):
            pack = self.packs[role] = Pack({ref.name: tuple(ref.parameter.shape) for ref in chosen}, storage.ranks)
            if self.streamer and self._refs.keys() == {"trained"}:
                self.encoded = (pinned_zeros((pack.numel,), storage.dtype, storage.device),)
                self.register_parameter(role, nn.Parameter(self.encoded[0]))
            elif role != self.matrices:
                flat = storage.resident.get(pack.names) if role == "frozen" else None
                flat = torch.zeros(pack.numel, dtype=storage.dtype, device=storage.device) if flat is None else flat
                self.register_parameter(role, nn.Parameter(flat, requires_grad=role == "trained"))
        if codec:
            self.codec, self.decode = codec, codec.decode
        # Between calls the block keeps an empty parameter in each place, to answer for its dtype and device.
        self._placeholder = torch.empty(0, dtype=storage.dtype, device=storage.device)
        self._unbind()
        block.forward = lambda *args, **kwargs: self(args, kwargs)  # DeepSpeed hooks positional arguments only

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return self._run(self.inference_forward, args, kwargs)
        if self.recompute:
            run = partial(self._run, self.training_forward)
            return recomputed(run, args, kwargs, draws_random_numbers=self.draws_random_numbers)
        with self._saving_by_address() if self.regathered else nullcontext():
            return self._run(self.training_forward, args, kwargs)

    def _run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._bound():
            return forward(*args, **kwargs)

    @contextmanager
    def _bound(self) -> Iterator[None]:
        for role, pack in self.packs.items():
            for ref, view in zip(self._refs[role], pack.unpack(self._flat(role)), strict=True):
                ref.set(view)
        try:
            yield
        finally:
            self._unbind()

    def _flat(self, role: str) -> Tensor:
        if role != self.matrices:
            return self.lend() if self.lend else getattr(self, role)
        encoded = self.streamer.fetch(self.encoded) if self.streamer else self.encoded
        return self.decode(*encoded) if role == "quantised" else encoded[0]

    def _unbind(self) -> None:
        for refs in self._refs.values():
            for ref in refs:
                ref.set(self._placeholder)

    def _saving_by_address(self) -> AbstractContextManager[None]:
        """Make autograd remember where a weight lies: saving the view would keep every gathered block alive."""
        flats = {flat.untyped_storage().data_ptr(): flat for flat in self.parameters()}

        def save(tensor: Tensor) -> Callable[[], Tensor]:
            flat = flats.get(tensor.untyped_storage().data_ptr())
            if flat is None:
                return tensor.detach().detach
            size, stride, offset = tensor.size(), tensor.stride(), tensor.storage_offset() - flat.storage_offset()
            return lambda: flat.detach().as_strided(size, stride, flat.storage_offset() + offset)

        return torch.autograd.graph.saved_tensors_hooks(save, lambda load: load())


class Assembly(nn.Module):
    """Everything that trains, as one module whose `forward` returns the losses: DeepSpeed takes a single model."""

    def __init__(
        self,
        components: Mapping[str, nn.Module],
        block_of: Callable[[str], str],
        losses: Callable[..., Tensor],
        storage: Storage,
    ) -> None:
        super().__init__()
        self._losses = losses
        self.units: list[Unit] = []
        self.blocks: list[Unit] = []
        for component, model in components.items():
            for path, buffer in list(model.named_buffers()):
                owner, _, attribute = path.rpartition(".")
                dtype = storage.dtype if buffer.is_floating_point() else buffer.dtype
                setattr(model.get_submodule(owner), attribute, buffer.to(storage.device, dtype))
            for block, refs in _divide(component, model, block_of).items():
                self.units.append(Unit(component, block, refs, storage, None if block is model else storage.codec))
                self.add_module(str(len(self.units)), self.units[-1])
                if block is not model:
                    self.blocks.append(self.units[-1])

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self._losses(batch)

    def flats(self, role: str, component: str | None = None) -> list[tuple[Any, Pack]]:
        """The "trained" or the "frozen" flat parameters, each with its layout."""
        units = [unit for unit in self.units if role in unit.packs and component in (None, unit.component)]
        return [(getattr(unit, role), unit.packs[role]) for unit in units]


def logical_name(component: str, parameter: str) -> str:
    """The name in checkpoints and exports, free of the levels that peft adds."""
    return f"{component}.{parameter}".replace(".base_layer.", ".").replace(".default.", ".")


def _divide(component: str, model: nn.Module, block_of: Callable[[str], str]) -> dict[nn.Module, list[ParameterRef]]:
    """Give each parameter to the block around it, or else to the model itself."""
    refs: dict[nn.Module, list[ParameterRef]] = {}
    for path, module in model.named_modules():
        for attribute, _ in module.named_parameters(recurse=False):
            name = logical_name(component, f"{path}.{attribute}".lstrip("."))
            refs.setdefault(model.get_submodule(block_of(path)), []).append(ParameterRef(name, module, attribute))
    return refs
