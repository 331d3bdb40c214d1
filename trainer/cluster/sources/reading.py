"""What the sources have in common."""

from collections.abc import Mapping

from ...base.errors import BadInput
from ...config.groups.cluster import ClusterSettings
from ..gpus import visible_gpus
from ..placement import MAX_NODES

Environ = Mapping[str, str]

DEFAULT_PORT = 29500
MAX_WORKERS = 1024


def number(environ: Environ, name: str, default: int | None = None, *, least: int = 0, most: int = 2**32) -> int:
    text = environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        found = f"is {text[:80]!r}" if text else "is not set"
        raise BadInput(f"The variable {name} {found}. It should be a number from {least} to {most}.")
    return int(text)


def port(environ: Environ, name: str) -> int:
    # A Kubernetes Service called `master` sets MASTER_PORT to its URL.
    if environ.get(name, "").startswith("tcp://"):
        return DEFAULT_PORT
    return number(environ, name, DEFAULT_PORT, least=1, most=65535)


def even_slots(settings: ClusterSettings, nodes: int, default: int | None = None) -> tuple[int, ...]:
    """As many workers on each node as the settings ask for, else the source's `default`, else one for each GPU."""
    each = settings.nproc_per_node
    if not each and settings.num_processes:
        each, rest = divmod(settings.num_processes, nodes)
        if rest:
            raise BadInput(f"--num_processes counts all nodes together, so it must be a multiple of {nodes}.")
    each = each or default or len(visible_gpus()) or 1
    if each > MAX_WORKERS:
        raise BadInput(f"No node can run {each} workers. Set --nproc_per_node to the GPUs of one node.")
    return (each,) * node_count(nodes)


def node_count(nodes: int) -> int:
    if nodes > MAX_NODES:
        raise BadInput(f"A job cannot have {nodes} nodes. The most is {MAX_NODES:,}.")
    return nodes


def unnamed_hosts(master: str, nodes: int) -> tuple[str, ...]:
    return (master, *(f"node-{node}" for node in range(1, node_count(nodes))))
