from collections.abc import Sequence

from ..naming import Config, Place, rename, stack
from ..spec import ATTENTION, Configs, Saved, Spec

NAMES = {
    "all_(final_layer|x_embedder).2-1": r"\1",
    **stack("to_q to_k to_v", "qkv"),
    "to_out.0": "out",
    "norm_([qk])": r"\1_norm",
}


class ZImageSpec(Spec):
    title = "Z-Image and Z-Image Turbo"
    pipeline_class = "ZImagePipeline"
    sibling_pipelines = ("ZImageImg2ImgPipeline",)
    denoiser_class = "ZImageTransformer2DModel"
    blocks = r"(noise_refiner|context_refiner|layers)\.\d+"
    patch_size = 2
    has_fixed_shapes = pads_prompts = False
    saved = Saved(compiled=14.2, fused=27.3, stock=31.0, more_if_trained=11.8)
    defaults = {
        "max_train_steps": 1000,
        "adam_weight_decay": 1e-4,
        "max_sequence_length": 512,
        "num_inference_steps": 50,
        "validation_guidance_scale": 4.0,
        "lora_layers": ATTENTION,
    }
    distilled = {"num_inference_steps": 8, "validation_guidance_scale": 0.0}

    def text_layers(self, model: Configs) -> Sequence[int]:
        return (model.config("text_encoder")["num_hidden_layers"] - 1,)

    def is_distilled(self, model: Configs) -> bool:
        """The two differ in no config but the scheduler's: the base model shifts by 6."""
        return model.config("scheduler").get("shift") == 3

    def width_and_depth(self, config: Config) -> float:
        return config["dim"] * (config["n_layers"] + config["n_refiner_layers"])

    def original_place(self, name: str, config: Config) -> Place:
        return Place(*rename(name, NAMES))

    def kohya_place(self, name: str, config: Config) -> Place:
        return Place(name)  # its LoRAs are named after the authors' release, which is in diffusers' layout


SPEC = ZImageSpec()
