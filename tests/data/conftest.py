import pytest

from trainer.config import Settings
from trainer.data import gather_subjects


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


@pytest.fixture
def gather(folder, tmp_path):
    """The subjects of a job on `folder`."""

    def gather(**changes):
        job = {
            "pretrained_model_name_or_path": "model",
            "instance_data_dir": str(folder),
            "instance_prompt": "sks",
            "output_dir": str(tmp_path / "out"),
            "resolution": 16,
        }
        return gather_subjects(Settings(**job | changes), tmp_path / "cache")

    return gather
