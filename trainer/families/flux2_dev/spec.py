from ..flux2.spec import Flux2KleinSpec


class Flux2DevSpec(Flux2KleinSpec):
    title = "FLUX.2 dev"
    pipeline_class = "Flux2Pipeline"
    takes_guidance = True
    distilled = {}


SPEC = Flux2DevSpec()
