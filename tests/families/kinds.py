"""Every family's miniatures, so that a new family is tested unasked."""

import random

from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from PIL import Image

from trainer.families import SPECS
from trainer.families.miniature import modules
from trainer.models.checks import family_of

# These pipelines take no argument for the sizes to which they scale references, and their own would dwarf a miniature.
pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE, pipeline_qwenimage_edit_plus.CONDITION_IMAGE_SIZE = 32 * 32, 64 * 64
_dimensions = pipeline_qwenimage_edit.calculate_dimensions
pipeline_qwenimage_edit.calculate_dimensions = lambda area, ratio: _dimensions(area // 32**2, ratio)

FAMILY_OF = {kind: name for name, module in modules().items() for kind in module.KINDS}
KINDS = list(FAMILY_OF)
FIRST_KINDS = [module.KINDS[0] for module in modules().values()]
TRANSFORMERS = [kind for kind in FIRST_KINDS if SPECS[FAMILY_OF[kind]].denoiser == "transformer"]


def spec_for(pipeline):
    return SPECS[family_of(type(pipeline).__name__, "the pipeline")]


def spec_of(kind):
    return SPECS[FAMILY_OF[kind]]


def static(seed, size):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def least_references(spec):
    """What a pipeline must be given besides a prompt."""
    return {"image": [static(7, (32, 32))]} if spec.needs_references else {}
