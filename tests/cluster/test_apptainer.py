"""The batch script in a real Apptainer. Its image is an empty folder, into which the script mounts this Python."""

import shutil
import sys
from pathlib import Path

from tests.cluster.trial import ENTRYPOINT


def bare_image(folder, venv):
    for name in ("etc", ".singularity.d/env", "dev", "proc", "sys", "tmp", "var/tmp", "root"):
        (folder / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts", "ld.so.cache"):
        shutil.copy(f"/etc/{name}", folder / "etc")
    (folder / ".singularity.d/env/10-path.sh").write_text(f'export PATH="{venv}/bin:/usr/bin"\n')
    return folder


def test_a_job_in_apptainer_saves_at_a_signal_and_comes_back(trial, slurm, hosts, undisturbed, tmp_path_factory):
    image = bare_image(trial.folder / "image", trial.venv("pausing"))
    packages = [path for path in sys.path if path.endswith("site-packages") and Path(path).exists()]
    folders = ["/usr", sys.base_prefix, sys.prefix, *packages, ENTRYPOINT.parent, tmp_path_factory.getbasetemp()]
    mounts = [f"--mount={folder}" for folder in dict.fromkeys(map(str, folders))]
    batch = slurm.submit(trial.folder, "--apptainer", image, *mounts, trial.config, APPTAINER_NO_PRIVS="1")
    batch.wait_for((trial.puppets.folder / "paused").exists)
    hosts.run("scancel", "--signal=USR1", batch.number)
    (trial.puppets.folder / "go").touch()

    assert "Stopped at step 3" in batch.ends("COMPLETED", 0, restarts=1).log
    assert trial.weights() == undisturbed.weights()
