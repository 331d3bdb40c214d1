"""The bytes that a rank sends in one step. A ring sends a tensor once to gather or scatter it, and twice to sum it."""

from dataclasses import dataclass
from typing import Self

from ..config import Settings
from ..job import Layout
from .memory import state_bytes, streamed_bytes
from .workload import Workload


@dataclass(frozen=True)
class Traffic:
    among_all: float
    """In rings through every rank, which are as fast as the slowest link between nodes."""
    within_node: float

    @property
    def total(self) -> float:
        return self.among_all + self.within_node

    @classmethod
    def of(cls, work: Workload, settings: Settings, layout: Layout, ranks: int) -> Self:
        value, passes = work.bytes_per_value, settings.gradient_accumulation_steps
        trained, frozen = work.trained * value, work.frozen * value
        if layout.zero_stage == 0:
            return cls(ring(2 * work.trained * (value if layout.stochastic_rounding else 4), ranks), 0)
        if layout.zero_stage < 3:
            return cls(ring(trained * (passes if layout.zero_stage == 2 else 1) + trained, ranks), 0)
        again = 0 if layout.keep_gathered else trained + frozen - work.last_used * value
        gathered = passes * (trained + frozen + again)
        if not layout.node_ranks:
            return cls(ring(gathered + passes * trained, ranks), 0)
        # Only weights that have just been updated come from other nodes.
        return cls(ring(trained + passes * trained, ranks), ring(gathered - trained, layout.node_ranks))


def over_pcie(work: Workload, settings: Settings, layout: Layout, ranks: int) -> float:
    """The bytes of offloaded weights, and of their gradients or state, that cross a rank's bus in one step."""
    value, fetched = work.bytes_per_value, sum(streamed_bytes(work, layout))
    if layout.zero_stage == 3 and layout.offload_parameters:
        fetched = (work.trained + work.frozen) * value / ranks
    updated = 2 * work.trained * value / ranks * layout.offload_optimizer
    if layout.streamed_blocks and not work.frozen:  # the state comes for the backward pass, and all goes back
        updated = fetched * (1 + 2 * state_bytes(settings, layout) / value)
    return 2 * settings.gradient_accumulation_steps * fetched + updated


def ring(size: float, ranks: int) -> float:
    return size * (ranks - 1) / ranks
