"""The model families, one folder each. docs/families.md says what a folder holds."""

from importlib import import_module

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
)
SPECS: dict[str, Spec] = {name: import_module(f".{name}.spec", __name__).SPEC for name in NAMES}
