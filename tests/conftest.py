import os

os.environ.update(
    AWS_ACCESS_KEY_ID="dreamfleet-tests",
    AWS_SECRET_ACCESS_KEY="dreamfleet-tests",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
if not os.environ.get("TESTS_USE_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or merely asking for a GPU would spoil the fork server

import functools
import logging
import shutil

import pytest

EVERYDAY_KINDS = ("sd", "sd15", "flux")


def pytest_collection_modifyitems(items):
    """`make test` takes one UNet and one transformer. The cases of the other families are `make test-families`."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("kind", parameters.get("stock", "sd")) not in EVERYDAY_KINDS:
            item.add_marker(pytest.mark.families)


@pytest.fixture(autouse=True)
def only_warnings_are_logged():
    """A command that ran in this process has lowered the level for good."""
    logging.getLogger("trainer").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """The folder of a tiny pipeline with random weights: `miniature("flux")`."""
    from trainer.families import miniature as miniatures

    return functools.cache(lambda kind: miniatures.build(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of five drawn photos. Copy it before changing it."""
    from trainer.commands.demo.pictures import draw_subject

    return draw_subject(tmp_path_factory.mktemp("photos"), side=48)


@pytest.fixture
def settings(miniature, photos, tmp_path):
    """The settings of a tiny job, for `harness.train(**settings("sd", rank=4))`. `name` names its output."""

    def settings(kind="flux", name="output", **changes):
        from tests.families.kinds import spec_of

        if spec_of(kind).needs_references and "reference_data_dir" not in changes:  # each photo is its own
            before = shutil.copytree(changes.get("instance_data_dir", photos), tmp_path / "own", dirs_exist_ok=True)
            changes["reference_data_dir"] = [str(before)]
        return {
            "pretrained_model_name_or_path": str(miniature(kind)),
            "instance_data_dir": str(photos),
            "instance_prompt": "a photo of sks toy",
            "output_dir": str(tmp_path / name),
            "work_dir": str(tmp_path / f"work-{name}"),
            "max_train_steps": 3,
            "learning_rate": 1e-3,
            "num_inference_steps": 2,
        } | changes

    return settings
