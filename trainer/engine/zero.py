"""ZeRO stages 1 to 3, by DeepSpeed through accelerate. All that we rely on of DeepSpeed's insides is in this file."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ..families.model import DTYPES
from ..job import Job
from ..plan.deepspeed import deepspeed_config
from .base import Engine
from .ops import forbid_compiling
from .optimizers import build_optimizer
from .packs import Pack, Partition, Span
from .state import Scalars
from .units import Assembly
from .world import World


class ZeroEngine(Engine):
    def __init__(self, job: Job, world: World, assemble: Callable[[], Assembly]) -> None:
        config = deepspeed_config(job.settings, job.layout)
        accelerator = _accelerator(config, world)
        self._shards_weights = job.layout.zero_stage == 3
        assembly = _sharding_as_built(assemble, config, job) if self._shards_weights else assemble()
        for unit in assembly.units:
            unit.regathered = self._shards_weights and not job.layout.keep_gathered

        components = dict.fromkeys(unit.component for unit in assembly.units)
        groups = {name: [flat for flat, _ in assembly.flats("trained", name)] for name in components}
        optimizer = build_optimizer(job, world, groups)
        self._engine, _ = accelerator.prepare(assembly, optimizer.torch_optimizer)
        unset_hf_deepspeed_config()  # or transformers would shard every model that is made from now on
        self._zero = self._engine.optimizer
        self._zero.loss_scaler.raise_error_at_min_scale = False  # the loop ends such a run, with a clearer message

        packs = dict(assembly.flats("trained"))
        masters = self._stage3_masters(packs, world.rank) if self._shards_weights else self._stage2_masters(packs)
        optimizer.allocate(masters)
        super().__init__(job, world, assembly, optimizer, masters)

    def _stage3_masters(self, packs: Mapping[Tensor, Pack], rank: int) -> list[Partition]:
        """Every flat parameter is cut into equal slices, and a master tensor strings this rank's slices together."""
        masters = []
        for master, flats in zip(self._zero.fp32_partitioned_groups_flat, self._zero.fp16_groups, strict=True):
            spans: list[Span] = []
            offset = 0
            for flat in flats:
                length = flat.partition_numel()
                spans += packs[flat].window(rank * length, length, offset)
                offset += length
            masters.append(Partition(master, spans))
        return masters

    def _stage2_masters(self, packs: Mapping[Tensor, Pack]) -> list[Partition]:
        """At stages 1 and 2 a group's flat parameters are strung together first, and the whole is then cut."""
        masters = []
        for master, flats in zip(self._zero.single_partition_of_fp32_groups, self._zero.bit16_groups, strict=True):
            spans: list[Span] = []
            for flat in flats:
                if place := flat._hp_mapping:
                    held = place.lp_fragment_address
                    spans += packs[flat].window(held.start, held.numel, place.hp_fragment_address.start)
                else:
                    spans += packs[flat].window(0, 0)
            masters.append(Partition(master, spans))
        return masters

    def _held(self, flat: Any, pack: Pack) -> Partition:
        if not self._shards_weights:
            return super()._held(flat, pack)
        return Partition(flat.ds_tensor, pack.window(self.world.rank * flat.partition_numel(), flat.partition_numel()))

    def _backward(self, batch: Mapping[str, Tensor], last: bool) -> Tensor:
        losses = self._engine(batch)
        self._engine.backward(losses[0])
        if not last:
            self._engine.step()  # only counts the micro-batch
        return losses.detach()

    def _update(self) -> Tensor:
        self._engine.step()
        return torch.as_tensor(float("inf") if self._zero.overflow else self._engine.get_global_grad_norm())

    @torch.no_grad()
    def _publish(self) -> None:
        if self._shards_weights:
            self._engine.empty_partition_cache()
            for group in range(len(self.masters)):
                self._zero._reassign_or_swap_out_partitioned_parameters(group)
            for flat in self.assembly.parameters():
                flat.ds_secondary_tensor = None  # type: ignore[attr-defined]  # a node's copy of the weights before
        else:
            self._zero.update_lp_params()

    def _loss_scale(self) -> Scalars:
        scaler = self._zero.loss_scaler
        return {"loss_scale": scaler.cur_scale, "steps_at_loss_scale": scaler.cur_iter - scaler.last_overflow_iter - 1}

    def _set_loss_scale(self, scale: float, steps: int) -> None:
        scaler = self._zero.loss_scaler
        scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = scale, steps, -1


def _accelerator(config: dict[str, Any], world: World) -> Any:
    forbid_compiling()
    import deepspeed
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState, state

    state.AcceleratorState._reset_state(reset_partial_state=True)  # a singleton, with the config of the run before
    deepspeed.get_accelerator().reset_peak_memory_stats = lambda *_: None  # the text encoders count towards the peak
    deepspeed.utils.logger.setLevel(logging.ERROR)
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]  # left by `accelerate launch`, they would overrule the settings
    if world.device.type == "cuda":  # DeepSpeed takes this for the device's index, even where a task sees one GPU
        os.environ["LOCAL_RANK"] = str(world.device.index)
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
    if world.device.type == "cpu":
        PartialState(cpu=True)  # or else each CPU rank believes that it is alone
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates what a processor lacks
    return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))


def _sharding_as_built(assemble: Callable[[], Assembly], config: dict[str, Any], job: Job) -> Assembly:
    """Each unit is cut down to this rank's slice before the next is made, so no rank ever holds the whole model."""
    from deepspeed import zero

    dtype = DTYPES[job.settings.mixed_precision]
    with zero.Init(config_dict_or_path=config, dtype=dtype, mem_efficient_linear=False):
        return assemble()
