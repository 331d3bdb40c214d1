"""Work that may fail on one rank, after which all ranks must go the same way."""

from collections.abc import Callable
from typing import TypeVar

from ..engine.world import World
from ..errors import Failure

T = TypeVar("T")


def on_every_rank(world: World, action: Callable[[], T]) -> list[T]:
    """Each rank's result. If the action raised a `Failure` anywhere, the first of them is raised everywhere."""
    outcome: T | Failure
    try:
        outcome = action()
    except Failure as failure:
        outcome = failure
    results = []
    for each in world.gather(outcome):
        if isinstance(each, Failure):
            raise each
        results.append(each)
    return results


def on_leader(world: World, action: Callable[[], T]) -> T:
    """The leader's result or `Failure`, on every rank."""
    return on_every_rank(world, lambda: [action()] if world.is_leader else [])[0][0]
