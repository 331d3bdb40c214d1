"""Several ranks over NCCL, through the real commands, against one plain process."""

import os
import signal
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.gpu.nodes import Nodes, difference, ends_with, without_tf32
from tests.harness import master_weights, metrics, train
from tests.storage.launchers import Launcher
from trainer.cluster.gpus import visible_gpus
from trainer.engine import world
from trainer.engine.base import Engine

# Adam divides by the gradient's size. Where that is mere rounding noise, a tiny epsilon would amplify it to the rate.
JOB = {"adam_epsilon": 1e-4, "global_batch_size": 6, "mixed_precision": "no", "compile": "off"}
PREVIEWS = {"validation_prompt": "sks", "num_validation_images": 3, "dino_model": "none", "clip_model": "none"}
OFFLOAD = {"offload_optimizer_device": "cpu"}
TOLERANCE = {"no": 1e-3, "fp16": 2e-2, "bf16": 2e-2}
"""Of the update. A lost step, rank or shard moves the weights by a third of it or more."""


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path) as nodes:
        yield nodes


def plainly(job, tmp_path, **changes):
    """The same job in one process, with none of the layout."""
    plain = {name: value for name, value in job.items() if not name.startswith("offload_")}
    plain |= {"zero_stage": 0, "compile": "off", "output_dir": str(tmp_path / "plain")} | changes
    if prompt := plain.get("validation_prompt"):
        plain["validation_prompt"] = (prompt,)
    return train(**plain, before=without_tf32)


def pictures(folder, pattern="*.png"):
    return np.stack([np.asarray(Image.open(file), float) for file in sorted(Path(folder).glob(pattern))])


@pytest.mark.parametrize(
    ("kind", "count", "options"),
    [
        ("flux", 2, {"zero_stage": 3, "compile": "on", "mixed_precision": "bf16"}),
        ("flux", 2, {"zero_stage": 0, "rank": 4, "compile": "auto"}),  # a CUDA graph
        ("flux", 2, {"zero_stage": 1, "train_text_encoder": True}),
        ("sd", 2, {"zero_stage": 2, "train_text_encoder": True}),
        ("sd3", 2, {"zero_stage": 2, **OFFLOAD}),
        ("flux", 3, {"zero_stage": 3, "optimizer": "adafactor"}),
        ("flux", 2, {"zero_stage": 3, **OFFLOAD, "offload_param_device": "cpu"}),
    ],
    ids=str,
)
def test_a_layout_trains_the_weights_of_one_plain_process(settings, nodes, tmp_path, kind, count, options):
    job = settings(kind, **JOB | options)
    said = ends_with(0, nodes.start(job, count))
    assert ("CUDA graph" in said, "compiled" in said) == (job["compile"] == "auto", job["compile"] == "on")
    share = difference(job, plainly(job, tmp_path))
    print(f"differs by {share:.1e} of the update")
    assert share < TOLERANCE[job["mixed_precision"]]
    trained = sum(weights.numel() for weights in master_weights(job["output_dir"]).values())
    assert nodes.elements_through_nccl() >= job["max_train_steps"] * trained


def test_class_images_and_previews_from_sharded_weights_are_the_plain_ones(settings, nodes, tmp_path):
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "num_class_images": 3}
    job = settings(**JOB | PREVIEWS | prior, zero_stage=3, train_text_encoder=True)
    job["class_data_dir"] = str(tmp_path / "class")
    nodes.run(job)
    plain = plainly(job, tmp_path)
    plainly(job, tmp_path, class_data_dir=str(tmp_path / "own"), output_dir=str(tmp_path / "other"), max_train_steps=1)

    assert difference(job, plain) < TOLERANCE["no"]
    assert np.abs(pictures(tmp_path / "class") - pictures(tmp_path / "own")).max() <= 1
    assert np.abs(pictures(job["output_dir"], "samples/*/*.png") - pictures(plain, "samples/*/*.png")).max() <= 1
    assert nodes.elements_through_nccl()


def at_step(step, rank, act):
    """Has one rank `act` while the others enter that step's collectives."""
    without_tf32()
    take_step = Engine.step

    def step_after_acting(engine, number, *arguments):
        if (number, engine.world.rank) == (step, rank):
            act()
        return take_step(engine, number, *arguments)

    Engine.step = step_after_acting


def signalled_at(step, number):
    return partial(at_step, step, 1, partial(signal.raise_signal, number))


@pytest.mark.parametrize(("count", "tolerance"), [(2, 0), (3, TOLERANCE["no"])])
def test_a_stopped_job_resumes_on_as_many_ranks_or_more(settings, nodes, tmp_path, count, tolerance):
    job = settings(**JOB, zero_stage=3, train_text_encoder=True, max_train_steps=4)
    undisturbed = nodes.start(job | {"output_dir": tmp_path / "undisturbed"})
    assert "Stopped at step 2" in ends_with(75, nodes.start(job, before=signalled_at(2, signal.SIGTERM)))
    assert "at step 2" in ends_with(0, nodes.start(job, count))
    ends_with(0, undisturbed)
    assert difference(job, tmp_path / "undisturbed") <= tolerance


def kill_the_node():
    os.kill(os.getppid(), signal.SIGKILL)
    threading.Event().wait()


def test_a_peer_that_dies_stops_the_job_and_the_same_command_finishes_it(settings, nodes):
    job = settings(**JOB, zero_stage=3, checkpointing_steps=1)
    survivor, _ = nodes.start(job, before=partial(at_step, 3, 1, kill_the_node))
    assert "has gone" in ends_with(75, [survivor])
    nodes.run(job)
    assert [row["step"] for row in metrics(job["output_dir"])] == [1, 2, 3]


def test_a_peer_that_freezes_stops_the_job(settings, nodes):
    job = settings(**JOB, zero_stage=3, peer_timeout=10)
    assert "Rank 1 has been frozen" in ends_with(75, nodes.start(job, before=signalled_at(2, signal.SIGSTOP)))


def hang_with_a_heartbeat():
    world.NCCL_TIMEOUT = timedelta(seconds=40)
    at_step(2, 1, threading.Event().wait)


def test_a_collective_that_never_ends_stops_the_job_after_our_timeout(settings, nodes):
    said = ends_with(75, nodes.start(settings(**JOB, zero_stage=3), before=hang_with_a_heartbeat))
    assert "Rank 0 was aborted, as NCCL's watchdog does" in said
    assert "Timeout(ms)=40000" in said


def test_zero_trains_where_each_task_sees_only_its_own_gpu(settings, tmp_path, nodes):
    """As under `srun --gpus-per-task=1`."""
    job, gpus = settings(**JOB, zero_stage=3), len(visible_gpus())
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "2"}
    step |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_NODEID": "0"}
    tasks = []
    for task in range(2):
        environ = step | {"SLURM_LOCALID": str(task), "CUDA_VISIBLE_DEVICES": str(task % gpus) if gpus else ""}
        if gpus == 1:
            environ |= {"NCCL_HOSTID": f"task-{task}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        flags = job | {"share_gpus": gpus == 1}
        tasks.append(nodes.enter_context(Launcher(flags, tmp_path / f"{task}.log", without_tf32, environ=environ)))
    ends_with(0, tasks)
    assert difference(job, plainly(job, tmp_path)) < TOLERANCE["no"]


def test_the_doctors_rehearsal_passes_on_one_nodes_workers(tmp_path):
    flags = {"work_dir": tmp_path / "work", "nproc_per_node": 2, "share_gpus": len(visible_gpus()) < 2}
    with Launcher(flags, tmp_path / "log", command=("doctor", "--train")) as doctor:
        said = ends_with(0, [doctor])
    assert "GB/s over nccl" in said
    assert ["ok", "training"] in [line.split()[1:3] for line in said.splitlines()]


def test_sample_draws_what_the_last_preview_showed(settings, nodes, tmp_path):
    job = settings(**PREVIEWS, rank=4, zero_stage=3, learning_rate=3e-2, global_batch_size=2)
    nodes.run(job)
    flags = {"prompt": "sks", "num_images": 3, "dest": tmp_path / "drawn", "work_dir": tmp_path}
    with Launcher(flags, tmp_path / "log", forbid_drawing_on_the_cpu, ("sample", job["output_dir"])) as sample:
        ends_with(0, [sample])
    drawn = pictures(tmp_path / "drawn")
    before, after = (pictures(job["output_dir"], f"samples/step-{step:06}/*.png") for step in (0, 3))
    assert np.abs(drawn - after).mean() < 0.25 * np.abs(drawn - before).mean()


def forbid_drawing_on_the_cpu():
    def check(module, inputs):
        assert all(each.is_cuda for each in inputs if isinstance(each, torch.Tensor) and each.ndim == 4)

    torch.nn.modules.module.register_module_forward_pre_hook(check)
