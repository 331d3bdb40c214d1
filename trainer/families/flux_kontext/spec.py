from typing import Any

from ..flux.spec import FluxSpec
from ..spec import Shapes


class FluxKontextSpec(FluxSpec):
    title = "FLUX.1 Kontext"
    pipeline_class = "FluxKontextPipeline"
    sibling_pipelines = ()
    reference_frames = (1,)
    defaults = {**FluxSpec.defaults, "validation_guidance_scale": 2.5}

    def size_arguments(self, width: int, height: int) -> dict[str, Any]:
        """Left to itself, the pipeline scales the picture and its reference to a megapixel."""
        return super().size_arguments(width, height) | {"max_area": width * height, "_auto_resize": False}

    def usual_pipeline(self, denoiser: Shapes) -> str | None:
        """Its tensors are those of FLUX.1 dev."""
        return None


SPEC = FluxKontextSpec()
