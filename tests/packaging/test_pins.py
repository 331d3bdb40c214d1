import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainer import __version__

PROJECT = Path(__file__).parents[2]
PYPROJECT = (PROJECT / "pyproject.toml").read_text()
CONSTRAINTS = (PROJECT / "constraints.txt").read_text()


@pytest.fixture
def split(tmp_path):
    """What docker/pins.py gives each layer of the image."""

    def split(*flags, pyproject=PYPROJECT, constraints=CONSTRAINTS):
        (tmp_path / "pyproject.toml").write_text(pyproject)
        (tmp_path / "constraints.txt").write_text(constraints)
        command = [sys.executable, PROJECT / "docker/pins.py", "layers", *flags]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
        return {file.name: file.read_text() for file in (tmp_path / "layers").iterdir()}

    return split


def test_every_dependency_is_pinned_to_a_version_that_it_allows():
    project = tomllib.loads(PYPROJECT)["project"]
    pins = dict(re.findall(r"^(\S+)==(\S+)$", CONSTRAINTS, re.MULTILINE))
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if (name := canonicalize_name(requirement.name)) != project["name"]:
                assert name in pins, f"add {name}, and whatever it brings along, to constraints.txt"
                assert pins[name] in requirement.specifier


def test_a_new_release_of_one_library_leaves_torch_and_the_ops_alone(split):
    before = split()
    after = split(
        pyproject=PYPROJECT + "\n[tool.edited]\n", constraints=re.sub(r"diffusers==.*", "diffusers==99", CONSTRAINTS)
    )
    assert {name for name in before if before[name] != after[name]} == {"constraints.txt"}


def test_torch_from_another_index_brings_its_own_cuda(split):
    assert "nvidia-cublas==" in split()["torch.txt"]
    layers = split("--torch-index=https://wheels.example.com/cu126")
    assert "torch==" in layers["torch.txt"]
    assert not re.search("nvidia|cuda|triton", "".join(layers.values()))


def test_extras_are_chosen_by_name(split):
    assert "pillow-heif" in split("--extras=heic,mpi")["requirements.txt"]
    assert "pillow-heif" not in split("--extras=mpi")["requirements.txt"]
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        split("--extras=heif")
    assert "choose from heic" in refusal.value.stderr


def test_the_manifests_name_the_tag_that_make_push_gives():
    assert f"newTag: {__version__} " in (PROJECT / "k8s/base/kustomization.yaml").read_text()
    assert f"/dreamfleet:{__version__}\n" in (PROJECT / "k8s/single-node.yaml").read_text()
