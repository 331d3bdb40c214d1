import re

from ..flux.spec import FluxSpec, TwoStreamSpec
from ..naming import T5, Config, Place, Section
from ..spec import Saved, Shapes


class ChromaSpec(TwoStreamSpec):
    title = "Chroma"
    pipeline_class = "ChromaPipeline"
    sibling_pipelines = ("ChromaImg2ImgPipeline",)
    denoiser_class = "ChromaTransformer2DModel"
    has_fixed_shapes = False  # diffusers makes its embedding of guidance on the host, in every call
    weighs_scores = True
    saved = Saved(compiled=15.0, fused=15.6, stock=17.6, more_if_trained=6.1)
    defaults = {**FluxSpec.defaults, "num_inference_steps": 35, "validation_guidance_scale": 5.0}

    def original_place(self, name: str, config: Config) -> Place:
        return super().original_place(re.sub(r"(\.norms\.\d+)\.weight", r"\1.scale", name), config)

    def sections(self, config: Config) -> dict[str, Section]:
        return super().sections(config) | {"text_encoder": T5}

    def usual_pipeline(self, denoiser: Shapes) -> str | None:
        is_chroma = "distilled_guidance_layer.in_proj.weight" in denoiser and "img_in.weight" in denoiser
        return "lodestones/Chroma1-HD" if is_chroma else None


SPEC = ChromaSpec()
