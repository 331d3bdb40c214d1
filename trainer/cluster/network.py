"""Ports, addresses and interfaces of this machine."""

import socket

LOOPBACK = "127.0.0.1"


def bind(port: int, *, private: bool = False) -> socket.socket:
    """A socket bound on loopback if `private`, else on all addresses of both IP versions.

    Until it listens it only reserves the port: the kernel gives that to nobody by chance, and a worker can still
    bind it on purpose.
    """
    both = not private and socket.has_dualstack_ipv6()
    bound = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if both:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind((LOOPBACK if private else "", port))
    except OSError:
        bound.close()
        raise
    return bound


def free_port() -> int:
    with bind(0) as bound:
        return int(bound.getsockname()[1])


def interfaces() -> dict[str, str]:
    """The interface of each of this machine's addresses."""
    import psutil

    return {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def local_address(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:").partition("%")[0]


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"
