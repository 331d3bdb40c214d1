"""A real Slurm on the two hosts."""

import re
from pathlib import Path

from tests.cluster.hosts import NODES
from tests.launcher.stage import wait_until

SCRIPT = Path(__file__).parents[2] / "slurm/train.sbatch"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
TmpFS={scratch}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
# Made-up nodes that are large enough for the script's own requests.
SlurmdParameters=config_overrides
NodeName=n[1-2] CPUs=32 RealMemory=256000 Gres=gpu:2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
# A requeued job waits for its credential to expire. The rest is patience with a loaded machine.
AuthInfo=cred_expire=10
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=240
MessageTimeout=60
MinJobAge=3600
"""


class Slurm:
    def __init__(self, hosts):
        self.hosts = hosts
        folder = hosts.folder / "slurm"
        (folder / "state").mkdir(parents=True)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, scratch=hosts.scratch))
        (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-1]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but none is mounted to detect
        hosts.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        hosts.run("sh", "-ec", "mkdir /run/munge; mknod /run/gpu0 c 1 3; mknod /run/gpu1 c 1 3")
        hosts.run("mungekey", "--create", "--keyfile", "/run/munge/key")
        files = [f"--{name}-file=/run/munge/{name}" for name in ("key", "log", "pid", "seed")]
        hosts.run("munged", "--force", *files)
        hosts.run("slurmctld")
        for node in NODES:
            (folder / f"spool-{node}").mkdir()
            hosts.run("slurmd", node=node)
        wait_until(
            lambda: hosts.run("sinfo", "--noheader", "--states=idle", "--format=%D", check=False) == "2", pause=0.5
        )

    def submit(self, folder, *arguments, options=(), **variables):
        """The shipped script, as it is, on both nodes."""
        command = ["env", f"--chdir={folder}", "sbatch", "--parsable", "--nodes=2", *options, SCRIPT, *arguments]
        return Batch(self.hosts, self.hosts.run(*command, **variables), folder)


class Batch:
    def __init__(self, hosts, number, folder):
        self.hosts, self.number, self._log = hosts, number, folder / f"dreamfleet-{number}.log"

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def show(self):
        return dict(re.findall(r"(\w+)=(\S*)", self.hosts.run("scontrol", "show", "job", self.number)))

    def update(self, **fields):
        self.hosts.run(
            "scontrol", "update", f"JobId={self.number}", *(f"{key}={value}" for key, value in fields.items())
        )

    def wait_for(self, condition):
        """Fails at once, with the log, if the job ends first."""
        wait_until(lambda: condition() or self._has_ended(), pause=0.5)
        assert condition(), self.log

    def ends(self, state, code=None, restarts=0):
        wait_until(self._has_ended, deadline=800, pause=0.5)
        shown = self.show()
        assert (shown["JobState"], int(shown["Restarts"])) == (state, restarts), self.log
        assert code is None or shown["ExitCode"] == f"{code}:0", self.log
        return self

    def _has_ended(self):
        return self.show()["JobState"] not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED")
