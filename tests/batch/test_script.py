"""batch.sbatch, with programs of one line in the place of Slurm's."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "slurm/batch.sbatch"


@pytest.mark.parametrize(
    ("code", "state", "restarts", "result", "requeued"),
    [
        (0, "RUNNING", 0, 0, False),
        (2, "RUNNING", 0, 2, False),
        (75, "RUNNING", 0, 75, True),
        (137, "RUNNING", 0, 75, True),
        (75, "CANCELLED", 0, 75, False),
        (75, "RUNNING", 20, 75, False),
    ],
)
def test_a_task_requeues_itself_alone_and_only_while_work_remains(tmp_path, code, state, restarts, result, requeued):
    programs = {"srun": f'printf "%s\\n" "$@"; exit {code}', "squeue": f"echo {state} None", "scontrol": 'echo "$@"'}
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": 7, "ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 4, "RESTART_COUNT": restarts}
    environ = {"PATH": f"{tmp_path}:{os.defpath}"} | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    command = ["bash", SCRIPT, "--apptainer=a.sif", "--mount", "/data sets", "my runs.yaml", "--seed=1"]
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True, check=False)
    container = ["apptainer", "exec", "--nv", "--bind", f"{tmp_path},/data sets", "--pwd", str(tmp_path), "a.sif"]
    words = [*container, "dreamfleet", "batch", "my runs.yaml", "--seed=1", *["requeue 7_4"] * requeued]
    assert (done.returncode, done.stdout.splitlines()) == (result, words)
