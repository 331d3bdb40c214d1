"""The shipped batch.sbatch, as an array on real Slurm."""

import json
import sys

from tests.cluster import many_runs
from tests.cluster.slurm import SCRIPT
from tests.cluster.trial import VENV
from tests.harness import train
from tests.launcher.stage import wait_until


def test_three_tasks_finish_each_good_run_once_while_they_are_killed(trial, hosts, miniature, photos, tmp_path):
    def on_head(function):
        return json.loads(hosts.run(sys.executable, "-P", many_runs.__file__, function))

    def logs():
        return "\n".join(file.read_text() for file in sorted(tmp_path.glob("dreamfleet-batch-*.log")))

    runs = many_runs.twenty_runs(miniature("flux"), photos)
    (tmp_path / "runs.yaml").write_text(json.dumps({"work_dir": str(hosts.scratch / "work"), "runs": runs}))
    on_head("make_bucket")
    submit = ["sbatch", "--parsable", "--array=1-3", SCRIPT.with_name("batch.sbatch"), "--venv", VENV, "runs.yaml"]
    array = hosts.run("env", f"--chdir={tmp_path}", *submit)
    try:
        on_head("disturb")
        for number in many_runs.GOOD:
            train(**runs[number] | {"output_dir": str(tmp_path / f"calm/{number}"), "work_dir": str(tmp_path / "work")})
        wait_until(lambda: not hosts.run("squeue", "--noheader", "--jobs", array), deadline=600, pause=1)
    finally:
        print(logs())

    tasks = hosts.run("squeue", "--noheader", "--states=all", "--jobs", array, "--Format=State,RestartCnt")
    states, restarts = zip(*map(str.split, tasks.splitlines()), strict=True)
    assert states == ("FAILED",) * 3 and hosts.run("scontrol", "show", "job", array).count(" ExitCode=2:0") == 3
    assert sum(map(int, restarts)) == sum(victim == "launcher" for victim, _ in many_runs.BLOWS)
    assert logs().count("Of 20 runs: 19 finished, 1 failed.") == 3 and "Traceback" not in logs()
    many_runs.assert_as_undisturbed(on_head("evidence"), tmp_path / "calm")
