"""A copy of k8s/, edited in the places where the manual tells users to edit it."""

import re
import shutil
import textwrap
from pathlib import Path

import yaml

from tests.image.engine import PROJECT
from tests.image.processes import call


def replace(file: Path, pattern: str, text: str) -> None:
    edited, count = re.subn(pattern, lambda _: text, file.read_text())
    assert count == 1, f"{file} has {count} matches of {pattern}"
    file.write_text(edited)


def copy_manifests(folder: Path) -> Path:
    return shutil.copytree(PROJECT / "k8s", folder / "k8s")


def prepare(folder: Path, registry: str, settings: dict) -> Path:
    """Sets the image and the settings, and shrinks the requests and the threads to fit this machine."""
    k8s = copy_manifests(folder)
    single, text = k8s / "single-node.yaml", yaml.safe_dump(settings)
    replace(k8s / "base/kustomization.yaml", r"newName: .* }", f"newName: {registry}/dreamfleet, newTag: test }}")
    replace(single, r"image: .*", f"image: {registry}/dreamfleet:test")
    for file in k8s.rglob("settings.yaml"):
        file.write_text(text)
    replace(single, r"(?<=settings.yaml: \|\n)(    .*\n)+", textwrap.indent(text, "    "))
    for file in (single, k8s / "base/job.yaml"):
        replace(file, r"requests: .*", "requests: { memory: 1Gi }")
        replace(file, r"(?=\n +envFrom:)", '\n            - { name: OMP_NUM_THREADS, value: "1" }')
    return k8s


def render(folder: Path) -> dict[str, dict]:
    """The objects of a kustomization, by kind, in the order in which they are applied."""
    return {each["kind"]: each for each in yaml.safe_load_all(call("kubectl", "kustomize", folder).stdout)}
