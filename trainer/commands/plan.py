"""`dreamfleet plan`: what `train` would do with these settings, with no GPU, no torch and no weights read."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import yaml

from ..base.errors import Exit, Failure
from ..base.stopwatch import breakdown
from ..cluster.placement import Placement
from ..cluster.sources import find_placement
from ..config import Parser
from ..data import forgetting
from ..job import Job
from ..parsing import parse
from ..plan import duration, summary
from ..plan.deepspeed import deepspeed_config
from ..plan.memory import GIB
from ..plan.prepare import prepare
from .batch import survey
from .launch import require_gpus

log = logging.getLogger(__name__)

ON_WHAT = " on H100s, without downloads or the network"


def main(argv: Sequence[str]) -> int:
    if survey.names_runs(argv):
        return survey.plan(argv)
    about = "Show what `train` would run with these settings. `dreamfleet plan RUNS` checks every run of a batch."
    parser = Parser(prog="dreamfleet plan", description=about)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    settings, options = parse(argv, parser)
    placement = find_placement(settings)
    try:
        require_gpus(placement, settings)
    except Failure as refusal:  # the plan may be for another machine
        log.warning("`train` would not start on this machine: %s", refusal)
    with forgetting(settings):
        job = prepare(settings, placement, weights=False)
    plan = _plan(job, placement)
    print(json.dumps(plan, indent=2) if options.json else _readable(job, plan))
    if placement.obstacle:
        log.warning("%s", placement.obstacle)
    return Exit.FINISHED


def _plan(job: Job, placement: Placement) -> dict[str, Any]:
    return {
        "scheduler": placement.scheduler,
        "hosts": list(placement.hosts),
        "node_rank": placement.node_rank,
        "nproc_per_node": placement.nproc_per_node,
        "world_size": placement.world_size,
        "master_addr": placement.master_addr,
        "master_port": placement.master_port,
        "hostfile": placement.hostfile,
        "ranks": [placement.variables(local_rank) for local_rank in placement.local_ranks],
        "settings": job.settings.model_dump(mode="json"),
        "layout": job.layout.model_dump(),
        "deepspeed": deepspeed_config(job.settings, job.layout) if job.layout.zero_stage else None,
        "memory": summary.memory(job),
        "seconds": duration.predict(job),
    }


def _readable(job: Job, plan: dict[str, Any]) -> str:
    memory = plan["memory"]
    sections = {
        "Settings": _yaml({name: value for name, value in plan["settings"].items() if value not in (None, [])}),
        "DeepSpeed": _yaml(plan["deepspeed"]) if plan["deepspeed"] else "not used at ZeRO stage 0",
        f"Hostfile ({plan['scheduler']})": plan["hostfile"],
        "This node's ranks": "\n".join(" ".join(map("=".join, rank.items())) for rank in plan["ranks"]),
        "Predicted": (
            f"trained:    {memory['trained_parameters']:,} parameters\n"
            f"GPU:        {memory['gpu_gib']:.1f} GiB each (weights {memory['weights_gib']:.1f}, "
            f"optimizer {memory['optimizer_gib']:.1f}, working {memory['working_gib']:.1f}), "
            f"and up to {memory['gpu_peak_gib']:.1f} if there is room\n"
            f"host:       {memory['host_gib']:.1f} GiB a rank, "
            f"and up to {memory['host_peak_gib']:.1f} while saving if there is room\n"
            f"checkpoint: {memory['checkpoint_gib']:.2f} GiB in all, stored in {memory['checkpoint_seconds']:.0f} s "
            f"if each node writes {summary.STORING_RATE / GIB} GiB/s\n"
            f"network:    {memory['sent_per_step_gib']:.2f} GiB sent by each rank in a step, "
            f"{memory['between_nodes_gib']:.2f} GiB from node to node\n"
            f"PCIe:       {memory['pcie_per_step_gib']:.1f} GiB for offloading in a step\n"
            f"time:       {breakdown(plan['seconds']) + ON_WHAT if plan['seconds'] else 'depends on the host'}"
        ),
    }
    blocks = ("\n  ".join([f"{title}:", *body.splitlines()]) for title, body in sections.items())
    return "\n\n".join([*blocks, summary.headline(job)])


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, allow_unicode=True, width=120)
