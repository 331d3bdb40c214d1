"""AdamW with one byte for each moment, scaled block by block as in Dettmers et al., 2022.

Blocks start where parameters start, so the state means the same on any number of ranks. A code is a root of its share
of the block's largest value, which spends the precision on small values. Codes round at random: a second moment moves
by a thousandth in a step, and would otherwise never move at all.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...job import Job
from ...plan.memory import UPDATE_PIECES
from ..packs import ALIGNMENT, Partition, round_up
from ..state import Shard
from ..streaming import Block
from .flat import DITHER, FlatOptimizer, Update, dither, store

TINY = 1e-37


@dataclass(frozen=True)
class Moments:
    """One row for each block. The fields' names are the slots' names in a checkpoint."""

    exp_avg_code: Tensor
    exp_avg_sq_code: Tensor
    exp_avg_scale: Tensor
    exp_avg_sq_scale: Tensor


class AdamW8bit(FlatOptimizer):
    def __init__(self, job: Job, groups: list[dict[str, Any]], device: torch.device) -> None:
        super().__init__(job, groups, device)
        self._update = self._fused(_update)

    def allocate(self, masters: list[Partition]) -> None:
        super().allocate(masters)
        self._blocks_at_once = max(2**14, _blocks(sum(master.weights.numel() for master in masters)) // UPDATE_PIECES)

    def _new_state(self, master: Partition) -> Block:
        blocks = master.weights.numel() // ALIGNMENT
        codes = (self._zeros(master, (blocks, ALIGNMENT), dtype) for dtype in (torch.int8, torch.uint8))
        scales = (self._zeros(master, (blocks, 1), torch.float32) for _ in range(2))
        return *codes, *scales

    def _apply(self, master: Partition, block: Block, gradient: Tensor, update: Update) -> None:
        betas, epsilon = (self.settings.adam_beta1, self.settings.adam_beta2), self.settings.adam_epsilon
        weights, gradient = block[0].view(-1, ALIGNMENT), gradient.view(-1, ALIGNMENT)
        for start in range(0, len(weights), self._blocks_at_once):
            blocks = slice(start, start + self._blocks_at_once)
            moments = Moments(*(each[blocks] for each in block[1:]))
            self._update(weights[blocks], gradient[blocks], moments, update, betas, epsilon)

    def shards(self) -> Iterator[Shard]:
        for master, state in self.state.items():
            moments = Moments(*state)
            for slot in ("exp_avg_code", "exp_avg_sq_code"):
                yield from master.shards(slot, getattr(moments, slot).view(-1))
            for span in (span for span in master.spans if span.length):
                shape = (_blocks(torch.Size(span.shape).numel()),)
                held = slice(_blocks(span.offset), _blocks(span.offset + span.length))
                for slot in ("exp_avg_scale", "exp_avg_sq_scale"):
                    scales = getattr(moments, slot).view(-1)[held]
                    yield Shard(span.name, slot, shape, _blocks(span.start), scales, master.owned)


def _blocks(elements: int) -> int:
    return round_up(elements, ALIGNMENT) // ALIGNMENT


def _update(
    weights: Tensor, raw: Tensor, moments: Moments, update: Update, betas: tuple[float, float], epsilon: float
) -> None:
    torch._check(weights.shape[1] == ALIGNMENT)  # a compiler that knows this keeps a block in registers
    gradient = update.gradient(raw)
    first = decoded("exp_avg", moments.exp_avg_code, moments.exp_avg_scale)
    first = first.lerp(gradient, update.mixing(1 - betas[0]))
    second = decoded("exp_avg_sq", moments.exp_avg_sq_code, moments.exp_avg_sq_scale)
    second = second.lerp(gradient.square(), update.mixing(1 - betas[1]))

    direction = first / (1 - betas[0] ** update.count) / ((second / (1 - betas[1] ** update.count)).sqrt() + epsilon)
    store(weights, weights.float() * update.retained - update.rate * direction)

    for moment, values in {"exp_avg": first, "exp_avg_sq": second}.items():
        codes, scales = encoded(moment, values, _round)
        getattr(moments, f"{moment}_code").copy_(codes)
        getattr(moments, f"{moment}_scale").copy_(scales)


def decoded(moment: str, codes: Tensor, scales: Tensor) -> Tensor:
    if moment == "exp_avg":
        roots = codes / 127
        return roots * roots.abs() * scales
    return (codes / 255).square().square() * scales


def encoded(moment: str, blocks: Tensor, rounded: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Codes, still as floats, and scales."""
    if moment == "exp_avg":
        scales = blocks.abs().amax(1, keepdim=True)
        return rounded(blocks.sign() * (blocks.abs() / (scales + TINY)).sqrt() * 127).clamp(-127, 127), scales
    scales = blocks.amax(1, keepdim=True)
    roots = (blocks / (scales + TINY)).sqrt().sqrt()
    # Never down to zero, from where the first moment's rounding error would become a huge step.
    return torch.where(roots > 0, rounded(roots * 255).clamp(1, 255), 0), scales


def _round(values: Tensor) -> Tensor:
    return (values + dither(values) / DITHER).floor()
