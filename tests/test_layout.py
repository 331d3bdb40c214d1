"""What is particular to a family lies in its folder."""

import ast
import re
from pathlib import Path

import pytest

import trainer
from trainer.families import NAMES

ROOT = Path(trainer.__file__).parent
FAMILY = re.compile(rf"(?<![a-z])({'|'.join(name.replace('_', '.?') for name in NAMES)})(?![a-z])")
KOHYAS_WORDS = {"flux_shift", "ss_sd_model_name"}  # a way to draw noise levels and a key of metadata, for any model


def named_in(source):
    """The imports, identifiers and one-word strings that name a family. Sentences may give one as an example."""
    fields = (value for node in ast.walk(ast.parse(source)) for _, value in ast.iter_fields(node))
    words = {value for value in fields if isinstance(value, str) and len(value.split()) == 1} - KOHYAS_WORDS
    return sorted(word for word in words if FAMILY.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", word).lower()))


@pytest.mark.parametrize(
    "source", ["from ..families.flux import xlabs", "is_sd3 = 1", "x == 'z-image'", "diffusers.FluxPipeline"]
)
def test_a_familys_name_is_found(source):
    assert named_in(source)


def test_no_code_outside_its_folder_names_a_family():
    own = [ROOT / "families" / name for name in (*NAMES, "__init__.py")]
    files = [file for file in ROOT.rglob("*.py") if not any(map(file.is_relative_to, own))]
    assert {str(file): names for file in files if (names := named_in(file.read_text()))} == {}
