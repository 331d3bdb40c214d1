import hashlib
import time

from hypothesis import example, given, settings

from tests.cluster.trial import VENV
from tests.launcher.nodelists import node_lists
from trainer.cluster.nodelist import expand_hosts


def test_a_flux_job_finishes_on_two_nodes_that_share_no_disk(undisturbed, miniature):
    assert "on 2 ranks" in undisturbed.batch.log and "ZeRO-3" in undisturbed.batch.log
    base = (miniature("flux") / "transformer/diffusion_pytorch_model.safetensors").read_bytes()
    assert undisturbed.weights() != hashlib.sha256(base).hexdigest()
    assert [file.name for file in undisturbed.folder.glob(".*")] == []


def test_the_time_limit_saves_and_requeues(trial, slurm, hosts, undisturbed):
    batch = slurm.submit(trial.folder, "--venv", trial.venv("pausing"), trial.config)
    batch.wait_for((trial.puppets.folder / "paused").exists)
    minutes = sum(int(part) * size for part, size in zip(batch.show()["RunTime"].split(":"), (60, 1, 0), strict=True))
    batch.update(TimeLimit=minutes + 5)  # so the script's five minutes of warning have begun
    batch.wait_for(lambda: "Got SIGUSR1" in batch.log)
    batch.update(TimeLimit=240)
    (trial.puppets.folder / "go").touch()

    batch.ends("COMPLETED", 0, restarts=1)
    assert (
        "Stopped at step 3" in batch.log
        and "Requeueing" in batch.log
        and "at step 3" in batch.log.split("Requeueing")[1]
    )
    assert trial.weights() == undisturbed.weights()


def test_scontrol_requeue_saves_and_comes_back_on_wiped_disks(trial, slurm, hosts, undisturbed):
    batch = slurm.submit(trial.folder, "--venv", trial.venv("pausing"), trial.config)
    batch.wait_for((trial.puppets.folder / "paused").exists)
    (trial.puppets.folder / "go").touch()
    hosts.run("scontrol", "requeuehold", batch.number)
    batch.wait_for(lambda: batch.show()["JobState"] in ("PENDING", "REQUEUE_HOLD"))
    assert "Stopped at step 3" in batch.log
    hosts.wipe_disks()
    hosts.run("scontrol", "release", batch.number)

    assert "Resuming" in batch.ends("COMPLETED", 0, restarts=1).log
    assert trial.weights() == undisturbed.weights()


def test_a_bad_config_fails_once(trial, slurm):
    trial.config.write_text(trial.config.read_text().replace("learning_rate", "lerning_rate"))
    batch = slurm.submit(trial.folder, "--venv", VENV, trial.config).ends("FAILED", 2)
    assert "Did you mean learning_rate" in batch.log.splitlines()[-1]


def test_a_crash_on_the_second_node_is_not_hidden_by_the_first_nodes_75(trial, slurm):
    trial.puppets.order("crash", 1)
    batch = slurm.submit(trial.folder, "--venv", trial.venv("puppet"), trial.config).ends("FAILED", 1)
    assert "On n2: Rank 1 crashed" in batch.log.splitlines()[-1] and "n1: task 0: Exited with exit code 75" in batch.log


def test_scancel_saves_and_stays_cancelled(trial, slurm, hosts):
    batch = slurm.submit(trial.folder, "--venv", trial.venv("puppet"), trial.config)
    trial.puppets.running(2)
    (trial.puppets.folder / "slow-save").touch()
    hosts.run("scancel", batch.number)
    batch.wait_for(lambda: trial.puppets.did("stopping") == [0, 1])
    time.sleep(3)  # srun would have killed them by now, were it going to
    (trial.puppets.folder / "slow-save").unlink()
    assert "Slurm has ended this attempt" in batch.ends("CANCELLED").log
    assert trial.puppets.did("saved") == [0, 1]


def test_preemption_saves_and_comes_back(trial, slurm, hosts):
    batch = slurm.submit(trial.folder, "--venv", trial.venv("puppet"), trial.config)
    trial.puppets.running(2)
    urgent = ["--partition=urgent", "--nodes=2", "--cpus-per-task=32", "--output=/dev/null", "--wrap=sleep infinity"]
    rival = hosts.run("sbatch", "--parsable", *urgent)
    batch.wait_for(lambda: batch.show()["JobState"] == "PENDING")
    assert trial.puppets.did("saved") == [0, 1]
    trial.puppets.reset()
    trial.puppets.order("finish", 0, 1)
    hosts.run("scancel", rival)
    batch.ends("COMPLETED", 0, restarts=1)


def test_a_dead_node_is_a_stop_and_not_a_failure(trial, slurm, hosts):
    batch = slurm.submit(trial.folder, "--max_requeues=0", "--venv", trial.venv("puppet"), trial.config)
    hosts.run("sh", "-c", "kill -KILL {child} {launcher}".format(**trial.puppets.running(2)[1]))
    assert "Node 1 (n2) has gone" in batch.ends("FAILED", 75).log


def test_requeueing_is_bounded(trial, slurm):
    (trial.puppets.folder / "stopping-0").touch()
    batch = slurm.submit(trial.folder, "--max_requeues=1", "--venv", trial.venv("puppet"), trial.config)
    assert "Submit the same command again" in batch.ends("FAILED", 75, restarts=1).log.splitlines()[-1]


def test_a_task_for_each_gpu_under_pmix(trial, hosts):
    trial.puppets.order("finish", 0, 1, 2)
    tasks = ["--mpi=pmix", "--nodes=2", "--ntasks=3", "--distribution=cyclic"]
    hosts.run("srun", *tasks, trial.venv("puppet") / "bin/dreamfleet", "--config", trial.config)
    names = ("SLURMD_NODENAME", "LOCAL_RANK", "WORLD_SIZE", "GLOO_SOCKET_IFNAME")
    places = [tuple(worker["environ"][name] for name in names) for worker in trial.puppets.running(3)]
    assert places == [("n1", "0", "3", "eth0"), ("n1", "1", "3", "eth0"), ("n2", "0", "3", "eth0")]


def test_the_doctor_rehearses_across_the_nodes(trial, slurm):
    log = slurm.submit(trial.folder, "--doctor", "--venv", VENV, trial.config).ends("COMPLETED", 0).log
    findings = {tuple(line.split()[:3]) for line in log.splitlines()}
    assert {("n1", "ok", "training"), ("n2", "ok", "bucket"), ("n2", "ok", "all-reduce")} <= findings
    assert "Resuming from s3://" in log and not trial.stored()


@given(node_lists().map(lambda example: example[0]))
@example("rack[0-1]_blade[0-3]")
@example("a[1-2]b[3-4]c[5,7]d[08-09]")
@example("z,n[9-11,008-011,2],a,n[098-101]")
@settings(derandomize=True, deadline=None, database=None, max_examples=100)
def test_node_lists_expand_as_scontrol_expands_them(slurm, hosts, nodelist):
    assert expand_hosts(nodelist) == hosts.run("scontrol", "show", "hostnames", nodelist).split()
