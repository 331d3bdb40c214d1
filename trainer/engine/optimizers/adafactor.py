"""Adafactor (Shazeer and Stern, 2018) at a given rate and without momentum, factored even when it is sharded.

An optimizer that is handed flat shards sees only vectors, and silently keeps a full second moment. This one knows which
rows of which matrix a shard holds. Ranks add up their row and column sums, and each keeps all the (small) factors.
A tensor counts as a matrix of its first dimension by all the others. For a vector that is exact.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ...job import Job
from ..packs import Partition, Span
from ..state import Shard
from ..streaming import Block
from ..world import World
from .flat import FlatOptimizer, Update, store

EPSILON = 1e-30
DECAY_POWER = -0.8


class _Matrix:
    """A parameter's span seen as whole rows."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.height, self.width = span.shape[0], math.prod(span.shape[1:])
        self.margins = (span.start % self.width, -(span.start + span.length) % self.width)
        self.rows = slice(span.start // self.width, math.ceil((span.start + span.length) / self.width))

    def held(self, flat: Tensor) -> Tensor:
        """With zeros for the parts of the first and last row that other ranks hold."""
        values = self.span.of(flat)
        return (F.pad(values, self.margins) if any(self.margins) else values).view(-1, self.width)

    def flatten(self, rows: Tensor) -> Tensor:
        return rows.view(-1)[self.margins[0] : self.margins[0] + self.span.length]


class Adafactor(FlatOptimizer):
    def __init__(self, job: Job, world: World, groups: list[dict[str, Any]]) -> None:
        super().__init__(job, groups, world.device)
        self._sharded = job.layout.zero_stage > 0 and world.size > 1
        self._is_leader = world.is_leader
        self._update = self._fused(_update)

    def allocate(self, masters: list[Partition]) -> None:
        self._matrices = {master: [_Matrix(span) for span in master.spans] for master in masters}
        super().allocate(masters)

    def _new_state(self, master: Partition) -> Block:
        return (self._zeros(master, (sum(m.height + m.width for m in self._matrices[master]),), torch.float32),)

    def _each(self, master: Partition, factors: Tensor) -> Iterator[tuple[_Matrix, Tensor, Tensor]]:
        """Each matrix with its row and its column factor."""
        matrices = self._matrices[master]
        parts = factors.split_with_sizes([size for matrix in matrices for size in (matrix.height, matrix.width)])
        return zip(matrices, parts[::2], parts[1::2], strict=True)

    def _apply(self, master: Partition, block: Block, gradient: Tensor, update: Update) -> None:
        weights, factors = block
        if self._sharded:
            self._apply_to_shards(master, factors, gradient, update)
            return
        matrices = self._matrices[master]
        for matrix, own in zip(matrices, factors.split([m.height + m.width for m in matrices]), strict=True):
            # Detached, they are no views to the compiler, which would otherwise mind what they are views of.
            self._update(matrix.held(weights).detach(), matrix.held(gradient).detach(), own.detach(), update)

    def _apply_to_shards(self, master: Partition, factors: Tensor, gradient: Tensor, update: Update) -> None:
        """The steps of `_update`, each for all matrices at once, with the ranks' sums added up in between."""
        gradient.masked_fill_(~update.applied, 0)
        squares = torch.zeros_like(factors)
        for matrix, by_row, by_column in self._each(master, squares):
            if matrix.span.length:
                held = matrix.held(gradient)
                by_row[matrix.rows] = _norm(held, dim=1).square() / matrix.width
                by_column += _norm(held, dim=0).square() / matrix.height
        squares = _total(squares) * torch.where(update.applied, update.gradient_scale, 0) ** 2
        factors.lerp_(squares + EPSILON, update.mixing(update.count**DECAY_POWER))

        def direction(matrix: _Matrix, by_row: Tensor, by_column: Tensor) -> Tensor:
            row_scale = (by_row[matrix.rows] / by_row.mean()).rsqrt() * update.gradient_scale
            row_scale, column_scale = (torch.where(update.applied, s, 0) for s in (row_scale, by_column.rsqrt()))
            return matrix.flatten((matrix.held(gradient) * row_scale[:, None]).mul_(column_scale))

        # The directions are computed twice rather than kept: together they are twice the size of the gradient.
        sizes = _total(torch.stack([_norm(direction(*each)).square() for each in self._each(master, factors)]))
        for size, (matrix, *factor) in zip(sizes, self._each(master, factors), strict=True):
            if matrix.span.length:
                rate = update.rate / (size / (matrix.height * matrix.width)).sqrt().clamp(min=1)
                weights = matrix.span.of(master.weights.detach())
                store(weights, direction(matrix, *factor).mul_(-rate).addcmul_(weights, update.retained))

    def shards(self) -> Iterator[Shard]:
        for master, (factors,) in self.state.items():
            owned = self._is_leader if self._sharded else master.owned
            for matrix, by_row, by_column in self._each(master, factors):
                yield Shard(matrix.span.name, "exp_avg_sq_row", (matrix.height,), 0, by_row, owned)
                yield Shard(matrix.span.name, "exp_avg_sq_col", (matrix.width,), 0, by_column, owned)


def _update(weights: Tensor, raw: Tensor, factors: Tensor, update: Update) -> None:
    """Of a whole matrix. `factors` are its rows' and then its columns'."""
    gradient = update.gradient(raw)
    squares = torch.cat([gradient.square().mean(1), gradient.square().mean(0)])
    factors.lerp_(squares + EPSILON, update.mixing(update.count**DECAY_POWER))
    by_row, by_column = factors[: weights.shape[0], None], factors[weights.shape[0] :]
    direction = torch.where(update.applied, gradient * (by_row / by_row.mean()).rsqrt() * by_column.rsqrt(), 0)
    rate = update.rate / direction.square().mean(1).mean().sqrt().clamp(min=1)
    store(weights, weights.float() * update.retained - rate * direction)


def _total(partial_sums: Tensor) -> Tensor:
    dist.all_reduce(partial_sums)
    return partial_sums


def _norm(values: Tensor, dim: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(values, dim=dim, dtype=torch.float32)
