"""Plain hosts: a hostfile, accelerate's flags, or this machine alone."""

import socket

from ...base.errors import BadInput
from ...config.groups.cluster import ClusterSettings
from ..hostfile import read_hostfile
from ..network import LOOPBACK, free_port, interfaces, is_loopback
from ..placement import Placement
from .reading import DEFAULT_PORT, Environ, even_slots, unnamed_hosts


def from_hostfile(settings: ClusterSettings, environ: Environ) -> Placement | None:
    if not settings.hostfile:
        return None
    listed = read_hostfile(settings.hostfile)
    hosts = tuple(listed)
    slots = even_slots(settings, len(hosts))
    if not settings.nproc_per_node:
        as_listed = tuple(count or slots[0] for count in listed.values())
        slots = as_listed if settings.num_processes in (None, sum(as_listed)) else slots
    node_rank = _find_this_host(hosts) if settings.machine_rank is None else settings.machine_rank
    obstacle = ""
    if node_rank is None:
        obstacle = (
            f"Cannot tell which line of {settings.hostfile} is this host, {socket.gethostname()}. "
            "List it once, by its name or address, or give --machine_rank."
        )
    return Placement("hostfile", hosts, slots, node_rank or 0, hosts[0], DEFAULT_PORT, obstacle=obstacle)


def from_flags(settings: ClusterSettings, environ: Environ) -> Placement | None:
    nodes = settings.num_machines or 1
    if nodes == 1 or settings.machine_rank is None or not settings.main_process_ip:
        return None
    hosts = unnamed_hosts(settings.main_process_ip, nodes)
    return Placement("flags", hosts, even_slots(settings, nodes), settings.machine_rank, hosts[0], DEFAULT_PORT)


def single_machine(settings: ClusterSettings) -> Placement:
    if (settings.num_machines or 1) > 1:
        raise BadInput(
            f"--num_machines is {settings.num_machines}, but no scheduler says where the nodes are. "
            "Give --machine_rank and --main_process_ip as well, or a --hostfile."
        )
    return Placement(
        "local", ("localhost",), even_slots(settings, 1), settings.machine_rank or 0, LOOPBACK, free_port()
    )


def _find_this_host(hosts: tuple[str, ...]) -> int | None:
    """By name if possible, since asking DNS about every line is slow, and may be too early."""
    name = socket.gethostname().lower()
    addresses = set(interfaces())
    tests = (
        lambda host: host.lower() == name,
        lambda host: host in addresses or host == "localhost",
        lambda host: host.lower().partition(".")[0] == name.partition(".")[0],
        lambda host: any(address in addresses or is_loopback(address) for address in _resolve(host)),
    )
    for test in tests:
        if matches := [node for node, host in enumerate(hosts) if test(host)]:
            return matches[0] if len(matches) == 1 else None
    return None


def _resolve(host: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return []
