"""A batch as one node sees it: a planner, and a slot for each GPU. It meets other nodes only at the outputs' leases."""

import logging
import os
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

from ...base.errors import BadInput, Failure, Stopped
from ...base.threads import in_background
from ...cluster.ending import record
from ...cluster.outcome import CONTINUE, Outcome
from ...cluster.signals import StopFlag
from ...cluster.sources import find_placement
from ...cluster.warm import WarmWorker
from ...config import Parser
from ...config.groups.cluster import ClusterSettings
from ...parsing.runs import read_shared
from ..launch import require_gpus
from .backlog import Backlog
from .slot import Slot
from .source import RunSource

log = logging.getLogger(__name__)

CAUSES_SHOWN = 10


def parser() -> Parser:
    parser = Parser(
        prog="dreamfleet batch",
        usage="%(prog)s RUNS [FLAGS]",
        description="Train many runs, one on each GPU at a time. Other flags are given to every run.",
    )
    parser.add_argument("runs", metavar="RUNS", help="A file of runs, or a folder or s3:// prefix of config files.")
    parser.add_argument(
        "--wait", metavar="SECONDS", type=float, default=0, help="When all is done, wait so long for new config files."
    )
    parser.add_argument("--retry_failed", action="store_true", help="Try again the runs that failed in training.")
    return parser


def launch(argv: list[str], stop: StopFlag) -> None:
    """Returns when every run is finished, here or elsewhere. Otherwise raises the `Failure` to exit with."""
    node, shared, options = read_shared(argv, parser())
    try:
        source = RunSource(options.runs, shared)
        if not options.wait >= 0 or (options.wait and source.is_file):
            raise BadInput("--wait is the seconds, from 0, for which a folder or s3:// prefix of files is watched.")
        if os.environ.get("WANDB_RUN_ID"):
            raise BadInput("WANDB_RUN_ID would make one W&B run of all the batch's. Unset it.")
        backlog = Backlog(source, stop, wait=options.wait, retry_failed=options.retry_failed)
        with closing(backlog):
            _work(backlog, node, group=source.name)
        _conclude(backlog)
    except Failure as failure:
        record(Outcome.of(failure), node.outcome_file)
        raise
    record(Outcome.of(None), node.outcome_file)


def _work(backlog: Backlog, node: ClusterSettings, group: str) -> None:
    placement = find_placement(node)
    require_gpus(placement, node)
    variables = {"WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP") or group}
    slots = [
        Slot(backlog, WarmWorker(placement, local_rank, node.peer_timeout, backlog.stop, variables))
        for local_rank in placement.local_ranks
    ]
    planner = in_background(backlog.plan_ahead)
    with ThreadPoolExecutor(len(slots), "slot") as threads:
        for ended in as_completed([threads.submit(slot.work) for slot in slots]):
            if ended.exception():
                backlog.stop.set("the failure of a worker")
                ended.result()
    try:
        planner.result(1)
    except TimeoutError:  # at exit Python would wait for its thread pools, and so for a whole download
        deadline = threading.Timer(2, os._exit, [Stopped.exit_code])
        deadline.daemon = True
        deadline.start()


def _conclude(backlog: Backlog) -> None:
    failures = {run.name: failure for run, failure in backlog.ended.items() if failure}
    counts = Counter(finished=len(backlog.ended) - len(failures), failed=len(failures), left=backlog.left)
    tally = f"Of {counts.total()} runs: {', '.join(f'{count} {name}' for name, count in counts.items() if count)}."
    if backlog.left:
        raise Stopped(f"Stopped by {backlog.stop.reason}. {tally} {CONTINUE}")
    if failures:
        causes = [f"  {name}: {failure}" for name, failure in failures.items()][:CAUSES_SHOWN]
        advice = "Correct them and run this again, with --retry_failed for those that had begun to train."
        is_passing = not all(isinstance(failure, BadInput) for failure in failures.values())
        raise (Failure if is_passing else BadInput)("\n".join([f"{tally} {advice}", *causes]))
    print(f"dreamfleet: finished: {tally if counts.total() else 'No run arrived.'}", file=sys.stderr)
