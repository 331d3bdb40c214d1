"""The batch script's container forms, up to the point where srun would take over."""

import os
import subprocess

import pytest

from tests.cluster.hosts import write_program
from tests.cluster.slurm import SCRIPT


def run_script(folder, *arguments):
    write_program(folder / "bin/srun", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    environ = {"PATH": f"{folder}/bin:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "12"}
    return subprocess.run([SCRIPT, *arguments], cwd=folder, env=environ, capture_output=True, text=True, check=False)


def test_shellcheck():
    checked = subprocess.run(
        ["shellcheck", *SCRIPT.parent.glob("*.sbatch")], capture_output=True, text=True, check=False
    )
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("runtime", ["apptainer", "pyxis"])
def test_container_commands(tmp_path, runtime):
    flags = ["my job.yaml", "--instance_prompt", "a $(photo) of 'sks'"]
    words = run_script(tmp_path, f"--{runtime}", "the#image", "--mount=/data sets", *flags).stdout.splitlines()
    mounts = f"{tmp_path}:{tmp_path},/data sets:/data sets"
    expected = {
        "apptainer": ["apptainer", "exec", "--nv", "--bind", mounts, "--pwd", str(tmp_path), "the#image"],
        "pyxis": ["--container-image=the#image", f"--container-mounts={mounts}", f"--container-workdir={tmp_path}"],
    }
    assert words[2:-2] == ["--cpus-per-task=12", *expected[runtime], "dreamfleet", "train", "--config", *flags]


@pytest.mark.parametrize(
    "arguments", [[], ["--venv"], ["--venv", "absent", "job.yaml"], ["--rank", "4"], ["--max_requeues=x", "job.yaml"]]
)
def test_mistakes_exit_2_before_srun(tmp_path, arguments):
    done = run_script(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (2, "") and "usage" in done.stderr
