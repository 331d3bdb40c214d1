"""Every family's miniatures, so that a new family is tested unasked."""

from trainer.families import SPECS
from trainer.families.miniature import modules

FAMILY_OF = {kind: name for name, module in modules().items() for kind in module.KINDS}
KINDS = list(FAMILY_OF)
FIRST_KINDS = [module.KINDS[0] for module in modules().values()]
TRANSFORMERS = [kind for kind in FIRST_KINDS if SPECS[FAMILY_OF[kind]].denoiser == "transformer"]


def spec_for(pipeline):
    return next(spec for spec in SPECS.values() if spec.pipeline_class == type(pipeline).__name__)


def spec_of(kind):
    return SPECS[FAMILY_OF[kind]]
