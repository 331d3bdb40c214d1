"""From stock models with no weights to an engine that is ready to load and train them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from ..families.model import Family
from ..job import Job
from ..plan.streaming import streamed_blocks
from .base import Engine
from .blockwise import BlockwiseEngine
from .fp8 import use_fp8_products
from .kernels import can_compile, can_fuse, compile_blocks
from .plain import PlainEngine
from .quantised import CODECS
from .streaming import Streamer
from .units import Assembly, Resident, Storage
from .world import World
from .zero import ZeroEngine


def build_engine(
    job: Job,
    world: World,
    family: Family,
    components: Mapping[str, nn.Module],
    losses: Callable[[Mapping[str, Tensor]], Tensor],
    resident: Resident,
) -> Engine:
    """`components` are on the meta device. `losses` calls them, and the first of its results is the one to minimise."""
    layout = job.layout
    name, block_of = job.model.denoiser, family.spec.block_of
    codec = CODECS[layout.frozen_codec] if layout.frozen_codec else None
    streamers = _streamers(components[name], block_of, layout.streamed_blocks, world)
    storage = Storage(world.device, family.dtype, codec, world.size, resident, streamers)
    fp8_layers = use_fp8_products(name, components[name], block_of) if layout.fp8_matmul else []
    compiles = layout.compile and can_compile(world.device)
    if job.settings.compile != "off" and can_fuse(world.device):
        family.fuse(components[name])
    assemble = partial(Assembly, components, block_of, losses, storage)
    unsharded = BlockwiseEngine if streamers and job.settings.method == "full" else PlainEngine
    engine = ZeroEngine(job, world, assemble) if layout.zero_stage else unsharded(job, world, assemble())
    engine.fp8_layers = fp8_layers

    denoiser = [unit for unit in engine.assembly.blocks if unit.component == name]
    for index, unit in enumerate(denoiser):  # evenly spread, so that large and small blocks get their share
        unit.recompute = math.ceil(layout.recompute * (index + 1)) > math.ceil(layout.recompute * index)
    if compiles:
        compile_blocks(denoiser)
    return engine


def _streamers(model: nn.Module, block_of: Callable[[str], str], count: int, world: World) -> dict[nn.Module, Streamer]:
    if not count:
        return {}
    sizes: Counter[str] = Counter()
    for path, parameter in model.named_parameters():
        sizes[block_of(path)] += parameter.numel() * (".lora_" not in path)
    del sizes[""]
    return dict.fromkeys(map(model.get_submodule, streamed_blocks(sizes, count)), Streamer(world.device))
