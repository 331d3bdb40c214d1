from ..naming import Config, Place, rename, stack
from ..qwen_image.spec import QwenImageSpec
from ..spec import ATTENTION, Configs, Saved


class QwenImage21Spec(QwenImageSpec):
    title = "Qwen-Image 2.1"
    pipeline_class = "QwenImage21Pipeline"
    sibling_pipelines = ()
    denoiser_class = "QwenImage21Transformer2DModel"
    vae_class = "AutoencoderKLQwenImage21"
    packing = 1
    side_in_tokens = 2
    predicts_batches = False
    saved = Saved(compiled=16.4, fused=23.3, stock=27.1, more_if_trained=8.2)
    defaults = {
        "max_train_steps": 500,
        "adam_weight_decay": 1e-4,
        "num_inference_steps": 40,
        "validation_guidance_scale": 1.0,
        "lora_layers": ATTENTION,
    }

    def tokenizer_of(self, encoder: str) -> str:
        return "processor"

    def is_distilled(self, model: Configs) -> bool:
        """Turbo comes with its own noise levels, which the pipeline takes whatever the number of steps."""
        return bool(model.index.get("sample_sigmas"))

    def original_place(self, name: str, config: Config) -> Place:
        return Place(*rename(name, stack("img_mlp.gate_layer img_mlp.proj", "img_mlp.gate_up")))

    def kohya_place(self, name: str, config: Config) -> Place:
        return Place(name)  # the authors' release is in diffusers' layout


SPEC = QwenImage21Spec()
