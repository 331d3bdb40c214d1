"""The real command, with another program in the place of each worker: `standin.py WORKER.py ARGUMENTS`."""

import sys

from trainer import cli
from trainer.cluster import agreement, supervisor
from trainer.commands import launch

if __name__ == "__main__":
    launch.module_command = lambda module, job_file: [sys.executable, "-P", sys.argv[1], str(job_file)]
    supervisor.GRACE_SECONDS = agreement.PROBE_SECONDS = 0.5
    sys.exit(cli.main(sys.argv[2:]))
