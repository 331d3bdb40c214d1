"""Reading hostfiles: `host slots=4` (DeepSpeed, Open MPI), `host:4` (MPICH), or a host alone, once for each slot."""

import ipaddress
import re
from pathlib import Path

from ..base.errors import BadInput
from ..config.text import read_text
from .placement import MAX_NODES

NAME = re.compile(r"\w[\w.-]*", re.ASCII)
COUNT = re.compile(r"[1-9][0-9]{0,3}")
LARGEST_FILE = 4 << 20


def read_hostfile(path: str) -> dict[str, int | None]:
    """Each host's slots, in the file's order. None where the file leaves that open."""
    hosts: dict[str, int | None] = {}
    for number, line in enumerate(read_text(Path(path).expanduser(), LARGEST_FILE).splitlines(), 1):
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0][:1000]).split():
            if not (entry := _entry(words)):
                raise BadInput(f"{path}, line {number}: cannot read {line.strip()[:80]!r}. Write `HOST slots=N`.")
            host, slots = entry
            hosts[host] = (hosts[host] or 1) + (slots or 1) if host in hosts else slots
    if not 0 < len(hosts) <= MAX_NODES:
        raise BadInput(f"{path} lists {len(hosts):,} hosts. Write one line `HOST slots=N` for each node of the job.")
    return hosts


def _entry(words: list[str]) -> tuple[str, int | None] | None:
    host, counts = words[0].rpartition("@")[2], []
    if not _is_address(host):
        host, *counts = host.split(":")[:2]
        if not NAME.fullmatch(host):
            return None
    for option in words[1:]:
        name, equals, value = option.partition("=")
        if not equals or name not in ("slots", "max_slots", "max-slots", "cpu", "port", "user", "ifhn", "binding"):
            return None
        if name in ("slots", "cpu"):
            counts.append(value)
    if len(counts) > 1 or not all(map(COUNT.fullmatch, counts)):
        return None
    return host, int(counts[0]) if counts else None


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
