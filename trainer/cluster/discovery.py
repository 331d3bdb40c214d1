"""Finding the server: which ports it may be on, and how a launcher knows its own job's from another's."""

import contextlib
import socket
import time

from ..base.errors import Failure
from ..config.groups.cluster import ClusterSettings
from . import network
from .channel import Channel
from .placement import Placement

SPARE_PORTS = 7
FAR_PORTS = range(11_000, 20_000)
ANSWER_SECONDS = 3


def rendezvous_ports(placement: Placement, settings: ClusterSettings) -> range:
    """The server takes the first of these that is free, so that two jobs can share a host."""
    if placement.scheduler in ("torchrun", "deepspeed", "external"):
        # Their own store may be on the port, and users give their next job the next one.
        first = FAR_PORTS[placement.master_port % len(FAR_PORTS)]
    elif settings.main_process_port:
        return range(placement.master_port, placement.master_port + 1)
    else:
        first = placement.master_port
    return range(first, min(first + 1 + SPARE_PORTS, 65536))


def bind_first_free(ports: range, *, private: bool = False) -> socket.socket:
    for port in ports:
        try:
            listener = network.bind(port, private=private)
        except OSError as error:
            reason = error.strerror
            continue
        try:
            listener.listen()
        except OSError as error:  # another job bound it at the same moment
            listener.close()
            reason = error.strerror
        else:
            return listener
    raise Failure(f"Cannot listen on port {ports[0]}: {reason}. Choose another with --main_process_port.")


def find_server(address: str, ports: range, key: str, *, any_job: bool) -> Channel | str:
    """One attempt: the connection, or why there is none. With `any_job`, the server on the first port will do."""
    reasons, fallback = [], None
    for port in ports:
        try:
            channel = Channel(socket.create_connection((address, port), timeout=ANSWER_SECONDS))
        except (socket.gaierror, UnicodeError):
            return "its name does not resolve"
        except OSError as error:
            reasons.append((error.strerror or "no answer").lower())
            continue
        greeting = _greeting(channel)
        if greeting.get("open") and greeting.get("key") == key:
            if fallback:
                fallback.close()
            return channel
        if greeting.get("open") and any_job and port == ports[0]:
            fallback = channel
        else:
            reasons.append("another job, or an earlier attempt, is there" if greeting else "no launcher answers")
            channel.close()
    return fallback or reasons[0]


def _greeting(channel: Channel) -> dict[str, object]:
    """The server speaks first, so that a stranger on a spare port is sent nothing but a heartbeat."""
    deadline = time.monotonic() + ANSWER_SECONDS
    while not channel.closed and time.monotonic() < deadline:
        with contextlib.suppress(IndexError):
            return channel.poll()[0]
        time.sleep(0.01)
    return {}
