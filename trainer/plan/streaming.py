"""Which blocks a streamed layout keeps in host memory. The planner counts the very ones that the engine takes."""

from collections.abc import Mapping


def streamed_blocks(sizes: Mapping[str, int], count: int) -> list[str]:
    """Evenly spread over each size of block, so that those in between give a copy time to arrive."""
    blocks = sorted(sizes, key=sizes.__getitem__, reverse=True)
    return [
        name for index, name in enumerate(blocks) if count * (index + 1) // len(blocks) > count * index // len(blocks)
    ]
