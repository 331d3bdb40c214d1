"""Kubernetes: Indexed Jobs, JobSets and Kubeflow's operators. All of them count pods, never GPUs."""

import socket
from pathlib import Path

from ...base.errors import BadInput
from ...config.groups.cluster import ClusterSettings
from ..placement import Placement
from .reading import DEFAULT_PORT, Environ, even_slots, node_count, number, port, unnamed_hosts

HOSTS_FILE = Path("/etc/hosts")


def from_indexed_job(settings: ClusterSettings, environ: Environ) -> Placement | None:
    """Pods are called `<job>-<index>`, and reach each other under the subdomain of a headless Service."""
    if "JOB_COMPLETION_INDEX" not in environ or settings.num_machines == 1:
        return None
    if not settings.num_machines:
        raise BadInput(
            "Kubernetes does not tell a pod how many others there are. "
            "Set DREAMFLEET_NUM_MACHINES to the Job's completions, or to 1 if each pod trains by itself."
        )
    index, nodes = number(environ, "JOB_COMPLETION_INDEX"), node_count(settings.num_machines)
    name = environ.get("HOSTNAME") or socket.gethostname()
    pod = name.partition(".")[0]
    if pod.endswith(f"-{index}"):
        job = pod.removesuffix(f"-{index}")
        domain = name.partition(".")[2] or _domain_of(pod) or job
        hosts = tuple(f"{job}-{node}.{domain}" for node in range(nodes))
    elif settings.main_process_ip:
        hosts = unnamed_hosts(settings.main_process_ip, nodes)
    else:
        raise BadInput(
            f"This pod's host name, {name}, does not end in its index, so the name of pod 0 is unknown. "
            "Remove hostNetwork and hostname from the pod, or give --main_process_ip."
        )
    return Placement("kubernetes", hosts, even_slots(settings, nodes), index, hosts[0], DEFAULT_PORT)


def from_kubeflow(settings: ClusterSettings, environ: Environ) -> Placement | None:
    """Kubeflow Trainer and recent PyTorchJobs set torchrun's options as variables."""
    if "PET_NNODES" not in environ:
        return None
    fewest, _, most = environ["PET_NNODES"].partition(":")
    if most not in ("", fewest):
        raise BadInput(f"PET_NNODES is {environ['PET_NNODES']}, but a job has a fixed size. Remove the elastic policy.")
    nodes = number({"PET_NNODES": fewest}, "PET_NNODES", least=1)
    master = environ.get("PET_MASTER_ADDR") or environ.get("MASTER_ADDR") or settings.main_process_ip
    if not master and nodes > 1:
        raise BadInput("PET_NNODES is set, but PET_MASTER_ADDR is not. Give node 0's name as --main_process_ip.")
    hosts = unnamed_hosts(master or "localhost", nodes)
    node_rank = number(environ, "PET_NODE_RANK" if "PET_NODE_RANK" in environ else "RANK", 0 if nodes == 1 else None)
    master_port = port(environ, "PET_MASTER_PORT" if "PET_MASTER_PORT" in environ else "MASTER_PORT")
    slots = even_slots(settings, nodes, _operators_workers(environ))
    return Placement("kubeflow", hosts, slots, node_rank, hosts[0], master_port)


def from_pytorch_job(settings: ClusterSettings, environ: Environ) -> Placement | None:
    """Older PyTorchJobs, and the platforms that copy them, set RANK and WORLD_SIZE for pods."""
    if "LOCAL_RANK" in environ or not all(environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return None
    hosts = unnamed_hosts(environ["MASTER_ADDR"], number(environ, "WORLD_SIZE", least=1))
    slots = even_slots(settings, len(hosts), _operators_workers(environ))
    return Placement("kubeflow", hosts, slots, number(environ, "RANK"), hosts[0], port(environ, "MASTER_PORT"))


def _operators_workers(environ: Environ) -> int | None:
    chosen = environ.get("PET_NPROC_PER_NODE", "auto") not in ("auto", "gpu", "cpu")
    return number(environ, "PET_NPROC_PER_NODE", least=1) if chosen else None


def _domain_of(pod: str) -> str:
    """The kubelet writes a pod's full name into its hosts file, long before DNS knows it."""
    names = HOSTS_FILE.read_text(errors="replace").split() if HOSTS_FILE.exists() else []
    return next((name.removeprefix(f"{pod}.") for name in names if name.startswith(f"{pod}.")), "")
