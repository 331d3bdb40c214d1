"""One rank of a training job. The launcher runs `python -m trainer.worker JOB_FILE`."""

import os
import sys
from pathlib import Path

from .cluster.heartbeat import serve
from .cluster.signals import StopFlag


def work(stop: StopFlag) -> None:
    from .base.console import setup_logging
    from .job import Job

    setup_logging(int(os.environ["RANK"]))
    job = Job.model_validate_json(Path(sys.argv[1]).read_bytes())

    from .train.run import train

    train(job, stop)


if __name__ == "__main__":
    serve(work)
