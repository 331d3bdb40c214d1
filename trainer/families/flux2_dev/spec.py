from collections.abc import Sequence

from ..flux2.spec import Flux2KleinSpec
from ..spec import Configs


class Flux2DevSpec(Flux2KleinSpec):
    title = "FLUX.2 dev"
    pipeline_class = "Flux2Pipeline"
    takes_guidance = True
    distilled = {}

    def text_layers(self, model: Configs) -> Sequence[int]:
        return 10, 20, 30


SPEC = Flux2DevSpec()
