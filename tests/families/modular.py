"""A stock modular pipeline, loaded as its users load it, with the handles that these tests know from classic ones."""

from pathlib import Path

import diffusers
from diffusers import DiffusionPipeline, Flux2Pipeline

from trainer.models.layout import INDEX, MODULAR_INDEX, read_json


def stock_pipeline(folder, **options):
    index = read_json(next(file for name in (INDEX, MODULAR_INDEX) if (file := Path(folder, name)).exists()))
    if not index["_class_name"].endswith("ModularPipeline"):
        return DiffusionPipeline.from_pretrained(folder, **options)
    stock = getattr(diffusers, index["_class_name"])
    cls, blocks = type(stock.__name__, (Handles, stock), {}), getattr(diffusers, stock.default_blocks_name)()
    blocks.sub_blocks.pop("prompt_upsampler")
    pipeline = cls(blocks, str(folder))
    pipeline.load_components(**options)
    pipeline.image_processor.register_to_config(vae_scale_factor=2 * pipeline.vae_scale_factor)  # it assumes 16
    return pipeline


class Handles:
    """FLUX.3 has FLUX.2's latents, and its own pipeline packs them only in the middle of a block."""

    _pack_latents = staticmethod(Flux2Pipeline._pack_latents)
    _patchify_latents = staticmethod(Flux2Pipeline._patchify_latents)
    _unpatchify_latents = staticmethod(Flux2Pipeline._unpatchify_latents)

    def _encode_vae_image(self, pixels, generator):
        state = diffusers.modular_pipelines.PipelineState()
        state.set("condition_images", [pixels])
        encode = self._blocks.sub_blocks["vae_encoder"].sub_blocks["image_conditioning"].sub_blocks["encode"]
        return encode(self, state)[1].image_cond_latents[0]

    def __call__(self, prompt=None, guidance_scale=3.5, max_sequence_length=None, output_type="pil", **inputs):
        if "guider" in self.components:
            self.update_components(guider=diffusers.ClassifierFreeGuidance(max(guidance_scale, 1.0)))
        if prompt is not None:
            (inputs["prompt"],) = [prompt] if isinstance(prompt, str) else prompt
            inputs["max_sequence_length"] = max_sequence_length or self.tokenizer.tokenizer.model_max_length
        state = super().__call__(output_type="pt" if output_type == "latent" else output_type, **inputs)
        state.set("images", state.latents if output_type == "latent" else state.images)
        return state

    def save_pretrained(self, folder):
        super().save_pretrained(str(folder))
