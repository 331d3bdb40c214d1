"""The one small job that the tests run in every way, and the strictest container that it must run in."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load

from tests.image.engine import IMAGE
from tests.image.processes import call

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
USER = 54321  # in no passwd file


def job_settings(root: str = "/data", output: str = "output", **changes) -> dict:
    return {
        "pretrained_model_name_or_path": f"{root}/model",
        "instance_data_dir": f"{root}/photos",
        "instance_prompt": "a photo of sks toy",
        "output_dir": f"{root}/{output}",
        "zero_stage": 3,
        "learning_rate": 0.001,
        "max_train_steps": 200,  # long enough to be disturbed on a fast machine
        "checkpointing_steps": 20,
    } | changes


def train_flags(**changes) -> list[str]:
    return ["train", *(f"--{name}={value}" for name, value in job_settings(**changes).items())]


def workspace(folder: Path, model: Path, photos: Path) -> Path:
    shutil.copytree(model, folder / "model")
    shutil.copytree(photos, folder / "photos")
    call("chmod", "-R", "a+rwX", folder)
    return folder


def container(data: Path | None, *flags: str) -> list[str]:
    """Arguments for `docker run`, up to the image's name."""
    mount = [f"--volume={data}:/data"] if data else []
    confinement = ["--read-only", f"--user={USER}:{USER}", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
    # Each node would start a thread for every core, and these nodes share theirs.
    return [*confinement, "--env=OMP_NUM_THREADS=1", *mount, *flags, IMAGE]


def assert_same_weights(exported: bytes, undisturbed: Path) -> None:
    actual, expected = load(exported), load((undisturbed / WEIGHTS).read_bytes())
    base = load((undisturbed.parent / "model" / WEIGHTS).read_bytes())
    assert actual.keys() == expected.keys()
    assert max(np.abs(expected[name] - base[name]).max() for name in base) > 0.01, "the job has not trained"
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)
