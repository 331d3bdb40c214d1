"""A training job as one node's launcher sees it: meet, check, agree, claim the output, run the workers."""

import argparse
import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from pydantic import ValidationError

from ..base.console import setup_logging
from ..base.errors import BadInput, Failure, Stopped
from ..base.storage import open_store
from ..cluster.agreement import check_shared_output, facts_of
from ..cluster.compatibility import require_usable_gpus
from ..cluster.ending import coordinated, record
from ..cluster.fabric import warn_of_small_shared_memory
from ..cluster.outcome import Outcome
from ..cluster.placement import Placement
from ..cluster.rendezvous import Rendezvous
from ..cluster.server import LINGER_SECONDS
from ..cluster.sharing import too_few_gpus
from ..cluster.signals import StopFlag
from ..cluster.sources import find_placement
from ..cluster.supervisor import module_command, run_workers
from ..config import Settings
from ..config.documents import read_mapping
from ..config.groups.cluster import ClusterSettings
from ..data import forgetting
from ..job import Job
from ..plan.prepare import prepare
from ..report import trackers
from ..state.claim import claim
from ..state.refusal import store_refusal, withdraw_refusal

log = logging.getLogger(__name__)


def train(settings: Settings, stop: StopFlag) -> None:
    """Returns once the export is stored. Otherwise raises the `Failure` that this node exits with."""
    placement = None
    try:
        placement = place(settings)
        with (
            coordinated(placement, settings, stop, purpose=settings.output_dir) as rendezvous,
            forgetting(settings, staged=True),
        ):
            _train(rendezvous, settings)
    except Failure as failure:
        if not isinstance(failure, Stopped) and _may_be_first(placement):
            store_refusal(settings.output_dir, str(failure))
        raise
    if not placement.launcher:
        withdraw_refusal(open_store(settings.output_dir))
    if not placement.local_rank:  # every node's log ends with what happened, though only the first logs progress
        print(f"dreamfleet: finished: The result is in {settings.output_dir}", file=sys.stderr)


def _train(rendezvous: Rendezvous, settings: Settings) -> None:
    rendezvous.join()
    check_gpus(rendezvous)
    if rendezvous.placement.node_rank == 0:
        rendezvous.run_interruptibly(lambda: trackers.check(settings))
    job = rendezvous.run_interruptibly(lambda: prepare(settings, rendezvous.placement))
    if not rendezvous.is_alone:
        rendezvous.agree(rendezvous.run_interruptibly(lambda: facts_of(job)))
    # The others wait for the leader's lease, so as not to touch an output that is finished or another job's.
    if not rendezvous.is_leader and rendezvous.agree():
        return
    with rendezvous.holding(claim(job, rendezvous.is_leader, rendezvous.stop)) as held:
        if rendezvous.is_leader and rendezvous.agree(note=held.finished):
            return
        warn_of_small_shared_memory(rendezvous.placement)
        check_shared_output(rendezvous, settings.output_dir)
        command = module_command("worker", write_job(job, rendezvous))
        run_workers(rendezvous, command, job.work_dir, revoked=held.lost.is_set)


def check_gpus(rendezvous: Rendezvous) -> None:
    """No node starts a download until all know that their workers can run. Collective."""
    rendezvous.run_interruptibly(lambda: require_gpus(rendezvous.placement, rendezvous.settings))
    rendezvous.agree()


def require_gpus(placement: Placement, settings: ClusterSettings) -> None:
    require_usable_gpus(placement.local_ranks)
    if not settings.share_gpus and (refusal := too_few_gpus(placement, os.environ)):
        raise BadInput(refusal)


def place(settings: ClusterSettings) -> Placement:
    """This launcher's placement, if it can be started from here."""
    try:
        placement = find_placement(settings)
        if placement.obstacle:
            raise BadInput(placement.obstacle)
    except BadInput as error:
        record(Outcome.of(error), settings.outcome_file)
        raise
    if placement.nodes > 1 and not placement.local_rank:
        where = f"Node {placement.node_rank} of {placement.shape} ({placement.scheduler})"
        log.info("%s, on %s. Node 0 logs the progress.", where, socket.gethostname())
    if len(placement.launcher_nodes) > 1:
        setup_logging(placement.rank(placement.local_ranks[0]))
    return placement


def refuse_together(error: BadInput, argv: Sequence[str], stop: StopFlag) -> NoReturn:
    """The settings do not load on this node. Tell the others, who would wait for it and then blame the network."""
    settings, placement = _salvage(argv), None
    with contextlib.suppress(Failure):
        placement = place(settings)
        if len(placement.launcher_nodes) > 1:
            log.error("%s (Telling the other nodes, for up to %d s.)", error, LINGER_SECONDS)
            with coordinated(placement, settings, stop, purpose="") as rendezvous:
                rendezvous.note(error)
                rendezvous.connect()
    record(Outcome.of(error), settings.outcome_file)
    if _may_be_first(placement) and (output_dir := _salvage_output(argv)):
        store_refusal(output_dir, str(error))
    raise error


def write_job(job: Job, rendezvous: Rendezvous) -> Path:
    job.work_dir.mkdir(parents=True, exist_ok=True)
    file = job.work_dir / f"job-{rendezvous.placement.launcher}.json"
    file.write_text(job.model_dump_json(), encoding="utf-8")
    return file


def _may_be_first(placement: Placement | None) -> bool:
    """Launcher 0 stores a refusal, so that it has one writer. One with no placement cannot leave it to another."""
    return placement is None or placement.launcher == 0


def _scraps(argv: Sequence[str], names: Iterable[str]) -> dict[str, str]:
    """What the flags and variables say of these names, whatever is wrong with the rest."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        parser.add_argument(*spellings, dest=name, nargs="?", default=os.environ.get(f"DREAMFLEET_{name.upper()}"))
    return {name: value for name, value in vars(parser.parse_known_args(argv)[0]).items() if value}


def _salvage_output(argv: Sequence[str]) -> str | None:
    found = _scraps(argv, ("output_dir", "config"))
    if "output_dir" not in found and "config" in found and Path(found["config"]).is_file():
        with contextlib.suppress(BadInput):
            found = read_mapping(Path(found["config"]))
    location = found.get("output_dir")
    return location if isinstance(location, str) and "$" not in location else None


def _salvage(argv: Sequence[str]) -> ClusterSettings:
    values = _scraps(argv, ClusterSettings.model_fields)
    try:
        settings = ClusterSettings.model_validate(values)
    except ValidationError as error:
        faulty = {problem["loc"][0] for problem in error.errors()}
        settings = ClusterSettings.model_validate({name: values[name] for name in values.keys() - faulty})
    return settings.model_copy(update={"join_timeout": min(settings.join_timeout, LINGER_SECONDS)})
