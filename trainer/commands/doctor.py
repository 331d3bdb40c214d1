"""`dreamfleet doctor`: start it as you would `train`, on one node or on all, with the same settings or with none."""

import secrets
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from .. import storage
from ..cluster.agreement import check_shared_output
from ..cluster.ending import together
from ..cluster.fleet import Fleet
from ..cluster.launch import check_gpus, place
from ..cluster.signals import stop_on_signals
from ..cluster.workers import module_command, run_workers
from ..config import Parser, parse
from ..doctor.findings import Finding, collect, show
from ..doctor.node import check_node
from ..doctor.rehearsal import rehearse
from ..errors import BadInput, Exit, Failure

UNSET = "(none)"
NOT_NEEDED = ("pretrained_model_name_or_path", "instance_data_dir", "instance_prompt", "output_dir")


def main(argv: list[str]) -> int:
    parser = Parser(prog="dreamfleet doctor", description="Check these nodes, their network and the output.")
    parser.add_argument(
        "--train",
        action="store_true",
        help="Also train a miniature model under ZeRO-3, stop it, resume it, and compare it with one plain process.",
    )
    with stop_on_signals(last_act=True) as stop, ExitStack() as afterwards:
        settings, options = parse(argv, parser, defaults=dict.fromkeys(NOT_NEEDED, UNSET))
        output_dir = None if settings.output_dir == UNSET else settings.output_dir
        with together(place(settings), settings, stop, purpose="doctor") as fleet:
            fleet.meet()
            if options.train and not output_dir and fleet.placement.nodes > 1:
                raise BadInput("`doctor --train` needs an --output_dir that all nodes reach. It leaves nothing there.")
            # One folder for each node: its ranks share their caches, even where each has a launcher of its own.
            name = f"doctor-{fleet.agree(note=secrets.token_hex(4))}-{fleet.placement.node_rank}"
            folder = storage.work_folders(settings)[1].with_name(name)
            folder.mkdir(exist_ok=True)
            afterwards.callback(shutil.rmtree, folder, ignore_errors=True)
            _examine(fleet, folder, output_dir, options.train)
        if fleet.is_leader:
            print("No problem was found.")
    return Exit.FINISHED


def _examine(fleet: Fleet, folder: Path, output_dir: str | None, train: bool) -> None:
    placement = fleet.placement
    findings = fleet.attend(lambda: check_node(placement, folder.parent, output_dir, fleet.settings.share_gpus))
    _report(fleet, findings, refusals=check_gpus)
    if output_dir:
        check_shared_output(fleet, output_dir)

    first_rank = placement.rank(placement.local_ranks[0])
    run_workers(fleet, module_command("doctor.worker", "probe_and_prepare" if train else "probe", folder), folder)
    _report(fleet, collect(folder, first_rank))
    if train:
        rehearse(fleet, folder, output_dir)
        _report(fleet, collect(folder, first_rank))


def _report(fleet: Fleet, findings: list[Finding], refusals: Callable[[Fleet], None] | None = None) -> None:
    """Every node gets to show its findings before a problem on one of them ends the examination."""
    problems = [finding for finding in findings if finding.level == "problem"]
    show(problems if fleet.placement.local_rank else findings, socket.gethostname())
    fleet.agree()
    if refusals:  # these end it as they would end `train`
        refusals(fleet)
    if problems:
        raise Failure(" ".join(f"{topic}: {text}. {fix}" for _, topic, text, fix in problems))
