"""The batch script's container forms, up to the point where srun would take over."""

import os
import subprocess

import pytest

from tests.cluster.hosts import write_program
from tests.cluster.slurm import SCRIPT


def run_script(folder, *arguments, **variables):
    write_program(folder / "bin/srun", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    environ = {"PATH": f"{folder}/bin:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "12"}
    environ |= {name: str(value) for name, value in variables.items()}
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
        "pyxis": [
            "--container-image=the#image",
            f"--container-mounts=/tmp:/tmp,{tmp_path}:{tmp_path},{mounts}",
            f"--container-workdir={tmp_path}",
            "--no-container-remap-root",
            "env",
            f"HOME={tmp_path}",  # for want of a home on this node
        ],
    }
    assert words[2:-2] == ["--cpus-per-task=12", *expected[runtime], "dreamfleet", "train", "--config", *flags]


def test_pyxis_gets_real_folders_for_cache_scratch_and_credentials(tmp_path):
    home, cache, scratch, keys = (tmp_path / name for name in ("home", "cache", "scratch", "keys"))
    for folder in (home / ".aws", cache, scratch):
        folder.mkdir(parents=True)
    (home / ".cache").symlink_to(cache)
    keys.touch()
    variables = {"HOME": home, "TMPDIR": scratch, "AWS_SHARED_CREDENTIALS_FILE": keys, "NETRC": tmp_path / "absent"}

    def mounts_and_words(**more):
        words = run_script(tmp_path, "--pyxis", "image", "job.yaml", **variables, **more).stdout.splitlines()
        [mounts] = [word.partition("=")[2] for word in words if word.startswith("--container-mounts=")]
        return mounts.split(","), words

    mounts, words = mounts_and_words()
    optional = {f"{path}:{path}:nofail" for path in (cache, scratch, keys)}
    assert set(mounts) == {"/tmp:/tmp", f"{home}:{home}", f"{tmp_path}:{tmp_path}", *optional}
    assert words[words.index("dreamfleet") - 1] == f"HOME={home}"

    models = tmp_path / "not yet made"
    assert f"{models}:{models}:nofail" in mounts_and_words(HF_HOME=models)[0]
    assert models.is_dir()


@pytest.mark.parametrize(
    "arguments", [[], ["--venv"], ["--venv", "absent", "job.yaml"], ["--rank", "4"], ["--max_requeues=x", "job.yaml"]]
)
def test_mistakes_exit_2_before_srun(tmp_path, arguments):
    done = run_script(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (2, "") and "usage" in done.stderr
