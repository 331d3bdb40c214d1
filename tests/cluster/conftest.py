import contextlib

import psutil
import pytest

from tests.cluster.hosts import HEAD_ADDRESS, Hosts
from tests.cluster.minio import minio
from tests.cluster.slurm import Slurm
from tests.cluster.trial import VENV, Trial


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    hosts = Hosts(tmp_path_factory.mktemp("hosts"))
    with contextlib.closing(hosts), minio(hosts.folder / "minio", HEAD_ADDRESS, 9000, prefix=hosts.prefix()) as bucket:
        hosts.environ |= bucket
        yield hosts


@pytest.fixture(scope="session")
def slurm(hosts):
    return Slurm(hosts)


@pytest.fixture
def trial(hosts, slurm, tmp_path, miniature, photos):
    daemons = hosts.processes()
    yield Trial(hosts, tmp_path, miniature("flux"), photos)
    hosts.run("scancel", "--user=root")
    for process in hosts.processes() - daemons:  # left by a test that failed
        with contextlib.suppress(psutil.Error):
            if not process.name().startswith("slurm"):
                process.kill()


@pytest.fixture(scope="session")
def undisturbed(hosts, slurm, tmp_path_factory, miniature, photos):
    """The job, run once by the shipped script with nothing replaced."""
    trial = Trial(hosts, tmp_path_factory.mktemp("undisturbed"), miniature("flux"), photos)
    trial.batch = slurm.submit(trial.folder, "--venv", VENV, trial.config).ends("COMPLETED", 0)
    return trial
