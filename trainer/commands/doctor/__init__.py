"""`dreamfleet doctor`: start it as you would `train`, on one node or on all, with the same settings or with none."""

import secrets
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ...base import storage
from ...base.errors import BadInput, Exit, Failure
from ...cluster.agreement import check_shared_output
from ...cluster.ending import coordinated
from ...cluster.rendezvous import Rendezvous
from ...cluster.signals import stop_on_signals
from ...cluster.supervisor import module_command, run_workers
from ...config import Parser
from ...parsing import parse
from ..launch import check_gpus, place
from .findings import Finding, collect, show
from .node import check_node
from .rehearsal import rehearse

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
        with coordinated(place(settings), settings, stop, purpose="doctor") as rendezvous:
            rendezvous.join()
            if options.train and not output_dir and rendezvous.placement.nodes > 1:
                raise BadInput("`doctor --train` needs an --output_dir that all nodes reach. It leaves nothing there.")
            # One folder for each node: its ranks share their caches, even where each has a launcher of its own.
            name = f"doctor-{rendezvous.agree(note=secrets.token_hex(4))}-{rendezvous.placement.node_rank}"
            folder = storage.work_folders(settings.work_dir, settings.output_dir)[1].with_name(name)
            folder.mkdir(exist_ok=True)
            afterwards.callback(shutil.rmtree, folder, ignore_errors=True)
            _examine(rendezvous, folder, output_dir, options.train)
        if rendezvous.is_leader:
            print("No problem was found.")
    return Exit.FINISHED


def _examine(rendezvous: Rendezvous, folder: Path, output_dir: str | None, train: bool) -> None:
    placement = rendezvous.placement
    findings = rendezvous.run_interruptibly(
        lambda: check_node(placement, folder.parent, output_dir, rendezvous.settings.share_gpus)
    )
    _report(rendezvous, findings, refusals=check_gpus)
    if output_dir:
        check_shared_output(rendezvous, output_dir)

    first_rank = placement.rank(placement.local_ranks[0])
    run_workers(
        rendezvous, module_command("commands.doctor.worker", "probe_and_prepare" if train else "probe", folder), folder
    )
    _report(rendezvous, collect(folder, first_rank))
    if train:
        rehearse(rendezvous, folder, output_dir)
        _report(rendezvous, collect(folder, first_rank))


def _report(
    rendezvous: Rendezvous, findings: list[Finding], refusals: Callable[[Rendezvous], None] | None = None
) -> None:
    """Every node gets to show its findings before a problem on one of them ends the examination."""
    problems = [finding for finding in findings if finding.level == "problem"]
    show(problems if rendezvous.placement.local_rank else findings, socket.gethostname())
    rendezvous.agree()
    if refusals:  # these end it as they would end `train`
        refusals(rendezvous)
    if problems:
        raise Failure(" ".join(f"{topic}: {text}. {fix}" for _, topic, text, fix in problems))
