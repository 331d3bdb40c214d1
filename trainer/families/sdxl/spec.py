from ..kohya import UNET_LAYERS, KohyaScripts
from ..naming import DENOISER, VAE, Config, Section, clip, open_clip
from ..spec import ATTENTION, Configs, Saved, Shapes
from ..unet import UNetSpec, context_width

USUAL = {
    "act_fn": "silu",
    "mid_block_scale_factor": 1,
    "resnet_out_scale_factor": 1,
    "resnet_skip_time_act": False,
    "resnet_time_scale_shift": "default",
}
"""What the fused layers assume. These are diffusers' defaults too, which a config may leave out."""
USUAL_BLOCKS = {
    *("DownBlock2D", "CrossAttnDownBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"),
    *("UNetMidBlock2D", "UNetMidBlock2DCrossAttn", None),
}


class StableDiffusionXLSpec(UNetSpec):
    title = "SDXL"
    pipeline_class = "StableDiffusionXLPipeline"
    sibling_pipelines = ("StableDiffusionXLImg2ImgPipeline",)
    text_encoders = trainable_text_encoders = ("text_encoder", "text_encoder_2")
    if_incomplete = " That is how SDXL's refiner looks: train the base model."
    blocks = r".*\.(resnets|transformer_blocks)\.\d+"  # one of its attentions holds up to a seventh of the UNet
    saved = Saved(fused=13.7, more_if_trained=0.85)
    is_fused = True
    full_rate = 5e-6
    defaults = {
        "max_train_steps": 500,
        "adam_weight_decay": 1e-4,
        "num_inference_steps": 25,
        "validation_guidance_scale": 5.0,
        "lora_layers": ATTENTION,
    }
    kohya_scripts = KohyaScripts(
        lora="sdxl_train_network.py", full=("sdxl_train.py",), network_module="networks.lora", lora_layers=UNET_LAYERS
    )

    def keeps_stock_layers(self, denoiser: Config) -> bool:
        blocks = {*denoiser["down_block_types"], denoiser.get("mid_block_type"), *denoiser["up_block_types"]}
        is_usual = all(denoiser.get(name, value) == value for name, value in USUAL.items())
        return not (is_usual and blocks <= USUAL_BLOCKS and denoiser.get("use_linear_projection"))

    def kohya_metadata(self, model: Configs) -> dict[str, str]:
        return {"modelspec.architecture": "stable-diffusion-xl-v1-base/lora", "ss_base_model_version": "sdxl_base_v1-0"}

    def sections(self, config: Config) -> dict[str, Section]:
        return {
            "unet": Section((DENOISER, ""), self.original_place),
            "vae": VAE,
            "text_encoder": Section(("conditioner.embedders.0.transformer.",), clip),
            "text_encoder_2": Section(("conditioner.embedders.1.model.",), open_clip),
        }

    def usual_pipeline(self, denoiser: Shapes) -> str | None:
        return "stabilityai/stable-diffusion-xl-base-1.0" if context_width(denoiser) == 2048 else None


SPEC = StableDiffusionXLSpec()
