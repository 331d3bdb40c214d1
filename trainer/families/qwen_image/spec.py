from typing import Any

from ..naming import Config, Section
from ..spec import ATTENTION, Saved, Spec


class QwenLatentSpec(Spec):
    """A transformer over 2×2 patches of Qwen-Image's latents, whose prompts keep their own lengths."""

    vae_class = "AutoencoderKLQwenImage"
    blocks = r"transformer_blocks\.\d+"
    packing = 2
    has_fixed_shapes = pads_prompts = False

    def vae_scale(self, config: Config) -> int:
        return 2 ** len(config["temperal_downsample"])

    def latent_channels(self, config: Config) -> int:
        return config["z_dim"]

    def sections(self, config: Config) -> dict[str, Section]:
        return {self.denoiser: Section.bare(self.original_place)}


class QwenImageSpec(QwenLatentSpec):
    title = "Qwen-Image"
    pipeline_class = "QwenImagePipeline"
    sibling_pipelines: tuple[str, ...] = ("QwenImageImg2ImgPipeline",)
    denoiser_class = "QwenImageTransformer2DModel"
    saved = Saved(fused=13.3, stock=16.9, more_if_trained=9.1)
    defaults = {
        "max_train_steps": 500,
        "adam_weight_decay": 1e-4,
        "max_sequence_length": 512,
        "num_inference_steps": 50,
        "validation_guidance_scale": 4.0,
        "lora_layers": ATTENTION,
    }

    def guidance_arguments(self, guidance: float) -> dict[str, Any]:
        """The pipeline ignores `guidance_scale`, and guides only away from a negative prompt that it is given."""
        return {"true_cfg_scale": guidance, "negative_prompt": ""}


SPEC = QwenImageSpec()
