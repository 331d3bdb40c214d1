import shlex

import pytest

from trainer.config import Parser
from trainer.parsing import parse

REQUIRED = {
    "pretrained_model_name_or_path": "model",
    "instance_data_dir": "photos",
    "instance_prompt": "a photo of sks dog",
    "output_dir": "out",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Settings from a command line and variables, in an empty working folder, with the required ones filled in."""
    monkeypatch.chdir(tmp_path)

    def load(command="", defaults=REQUIRED, **environ):
        return parse(shlex.split(command), Parser(prog="dreamfleet train"), defaults=defaults, environ=environ)[0]

    return load


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
