"""What a layout costs in time and in precision, as one number to rank layouts by."""

from ..config import Settings
from ..job import Layout
from .hardware import Hardware
from .memory import Footprint, freed_late
from .traffic import over_pcie
from .workload import Workload

FLOP_PER_BYTE = 8000
"""What a GPU computes while a byte crosses its bus: between an RTX 4090's on PCIe 4 and an H100's on PCIe 5."""


def cost_of(layout: Layout, work: Workload, settings: Settings, hardware: Hardware) -> float:
    """Roughly the share of a step's time that the layout adds. Giving up precision counts as doubling it."""
    cost = layout.recompute / 3 + (0.0, 0.05, 0.06, 0.1)[layout.zero_stage]
    if layout.zero_stage == 0 and hardware.ranks > 1 and hardware.is_cuda and not work.frozen:
        cost += 0.08  # its all-reduce is in fp32, and overlaps with nothing
    if layout.zero_stage == 3:
        if settings.gradient_accumulation_steps == 1 and not work.is_unet and not work.frozen:
            cost -= 0.09  # it then sends no more than the lower stages, and gathers while the blocks before compute
        cost += 0.4 * bool(work.frozen)  # a frozen base that stays whole needs no network at all
        if not layout.keep_gathered:  # a second gather, over the links in a node or over slower ones
            cost += 0.03 if hardware.has_fast_links else 0.1 if layout.node_ranks else 0.4
    if layout.zero_stage and _is_cramped(layout, work, settings, hardware):
        cost += 0.1
    if not layout.cuda_graph:
        cost += 0.5 if work.is_unet else 0.15
    cost += layout.eight_bit_adam + 0.2 * layout.stochastic_rounding + bool(layout.frozen_codec)
    if layout.offload_parameters:
        cost += _waiting_for_blocks(layout, work, settings, hardware) + (3 if layout.zero_stage else 0.05)
    if layout.streams and not work.frozen:  # it clips in another way, which is not what asking to offload asks for
        cost += 10 if settings.given("offload_param_device") else 0.2
    if layout.offload_optimizer or layout.offload_parameters:
        cost += 20 * (Footprint.of(work, settings, layout, hardware.ranks).host > hardware.installed_memory)
    return cost + 3 * layout.offload_optimizer


def _waiting_for_blocks(layout: Layout, work: Workload, settings: Settings, hardware: Hardware) -> float:
    """Copies hide behind a third of a step's arithmetic going forward, and behind a step's worth going backward."""
    if not hardware.is_cuda:
        return 0
    fetched = over_pcie(work, settings, layout, hardware.ranks) / (2 * settings.gradient_accumulation_steps)
    copying = fetched * FLOP_PER_BYTE / (3 * (work.frozen or work.trained) * work.tokens)
    return max(0, copying - 1 / 3) + max(0, copying - 1)


def _is_cramped(layout: Layout, work: Workload, settings: Settings, hardware: Hardware) -> bool:
    """DeepSpeed's streams free blocks late. With no room for those, the allocator stalls the GPU to get them back."""
    if hardware.gpu_memory is None:
        return False
    return Footprint.of(work, settings, layout, hardware.ranks).gpu + freed_late(work, layout) > hardware.gpu_memory
