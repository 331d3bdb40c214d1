"""Slurm's compressed lists. `scontrol` would expand them, but containers do not have it."""

import itertools
import math
import re

from ..base.errors import BadInput
from .placement import MAX_NODES

ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
BRACKETS = re.compile(r"\[([^\]]*)\]")
RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
REPEAT = re.compile(r"([0-9]{1,6})(?:\(x([0-9]{1,9})\))?")
LONGEST_NAME = 253


def expand_hosts(nodelist: str) -> list[str]:
    """`a,n[08-10]` is a, n08, n09 and n10."""
    if ENTRY.sub("", nodelist).replace(",", "").strip():
        raise _refusal(nodelist, "its brackets do not match")
    hosts: list[str] = []
    for entry in ENTRY.findall(nodelist):
        pieces = BRACKETS.split(entry)
        texts, brackets = pieces[::2], [_ranges(piece, nodelist) for piece in pieces[1::2]]
        if sum(map(len, texts)) + len(brackets) > LONGEST_NAME:
            raise _refusal(nodelist, "no host has so long a name")
        count = math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets)
        if len(hosts) + count > MAX_NODES:
            raise _refusal(nodelist, f"it names more than {MAX_NODES:,} nodes")
        choices = [[f"{n:0{width}}" for numbers, width in ranges for n in numbers] for ranges in brackets]
        # Slurm counts the last bracket fastest, but then the others from the left.
        for *outer, last in itertools.product(*choices[-2::-1], choices[-1] if choices else [""]):
            chosen = itertools.zip_longest(texts, [*reversed(outer), last], fillvalue="")
            hosts.append("".join(itertools.chain.from_iterable(chosen)))
    if not hosts:
        raise _refusal(nodelist, "it is empty")
    return hosts


def expand_counts(counts: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2 and 1."""
    expanded: list[int] = []
    for item in counts.split(","):
        match = REPEAT.fullmatch(item.strip())
        if not match or not int(match[1]) or len(expanded) + int(match[2] or 1) > MAX_NODES:
            raise BadInput(f"Cannot read Slurm's tasks per node, {counts[:80]!r}. They should look like 2(x3),1.")
        expanded += [int(match[1])] * int(match[2] or 1)
    return expanded


def _ranges(inside: str, nodelist: str) -> list[tuple[range, int]]:
    """Each range in one pair of brackets, with the width that its numbers are padded to."""
    ranges = []
    for item in inside.split(","):
        match = RANGE.fullmatch(item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise _refusal(nodelist, f"{item[:40]!r} is not a number or a rising range")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges


def _refusal(nodelist: str, reason: str) -> BadInput:
    return BadInput(f"Cannot read Slurm's node list {nodelist[:80]!r}: {reason}. It should look like a,n[1-3,7].")
