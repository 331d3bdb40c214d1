"""One rank of a training job. The launcher runs `python -m trainer.worker JOB_FILE`."""

import os
import sys
from pathlib import Path

from .cluster.lifeline import serve
from .cluster.signals import StopFlag


def work(stop: StopFlag) -> None:
    from .job import Job
    from .reporting.console import setup_logging

    setup_logging(int(os.environ["RANK"]))
    job = Job.model_validate_json(Path(sys.argv[1]).read_bytes())

    from .training.run import run

    run(job, stop)


if __name__ == "__main__":
    serve(work)
