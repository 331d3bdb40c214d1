"""The model families, one folder each. docs/families.md says what a folder holds."""

from importlib import import_module
from importlib.util import find_spec

from .spec import Spec

NAMES = (
    "sd",
    "sdxl",
    "sd3",
    "flux",
    "flux_kontext",
    "flux2",
    "z_image",
    "qwen_image",
    "flux2_dev",
    "chroma",
    "krea2",
    "qwen_image21",
    "qwen_edit",
    "flux3",
    "qwen_edit_first",
)
SPECS: dict[str, Spec] = {name: import_module(f".{name}.spec", __name__).SPEC for name in NAMES}


def demo_family() -> str:
    """The one that `demo` and `doctor` train. A family offers itself by having a demo.py."""
    return next(name for name in NAMES if find_spec(f".{name}.demo", __name__))
