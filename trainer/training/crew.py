"""Ranks that share out a long task, and agree on when to abandon it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ..engine.world import World
from ..errors import Stopped

T = TypeVar("T")


class Flag(Protocol):
    def is_set(self) -> bool: ...


@dataclass(frozen=True)
class Crew:
    world: World
    nodes: int
    stop: Flag

    def check_stop(self) -> None:
        """Raise on every rank if any was told to stop. Collective."""
        if self.world.any(self.stop.is_set())[0]:
            raise Stopped("Stopped before training went any further. Run the same command again to continue.")

    def turns(self, items: Sequence[T], each: int = 1) -> Iterator[Sequence[T]]:
        """`items`, in helpings of `each` for every rank. Collective."""
        helping = each * self.world.size
        for start in range(0, len(items), helping):
            self.check_stop()
            yield items[start : start + helping]

    def spread(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """Given the files that this rank made, those that it must write for every node to have all. Collective."""
        if self.nodes == 1:
            return files
        everyones = {name: content for made in self.world.gather(files) for name, content in made.items()}
        return everyones if self.world.is_node_leader else {}
