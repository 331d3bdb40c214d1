from ..kohya import UNET_LAYERS, KohyaScripts
from ..naming import DENOISER, VAE, Config, Place, Section, clip, open_clip
from ..spec import ATTENTION, Configs, Shapes
from ..unet import UNetSpec, context_width


class StableDiffusionSpec(UNetSpec):
    title = "Stable Diffusion 1.x and 2.x"
    pipeline_class = "StableDiffusionPipeline"
    sibling_pipelines = ("StableDiffusionImg2ImgPipeline",)
    trainable_text_encoders = ("text_encoder",)
    blocks = r".*\.(resnets|attentions)\.\d+"
    full_rate = 2e-6
    defaults = {
        "max_train_steps": 800,
        "adam_weight_decay": 1e-2,
        "num_inference_steps": 25,
        "validation_guidance_scale": 7.5,
        "lora_layers": ATTENTION,
    }
    kohya_scripts = KohyaScripts(
        lora="train_network.py",
        full=("train_db.py", "fine_tune.py"),
        network_module="networks.lora",
        lora_layers=UNET_LAYERS,
        with_text_encoder=("train_db.py",),
        takes_clip_skip=True,
    )

    def resolution(self, model: Configs) -> int:
        """The first SD 1.x configs say 32 for a model trained at 64. The stock pipeline corrects them too."""
        release = model.config("unet").get("_diffusers_version", "0.9").split(".")[:2]
        is_early = [int(part) for part in release if part.isdigit()] < [0, 9]
        return max(super().resolution(model), 64 * model.vae_scale * is_early)

    def kohya_place(self, name: str, config: Config) -> Place:
        return Place(name)  # kohya trains these on diffusers' UNet, and later models in their original form

    def kohya_prefix(self, encoder: str) -> str:
        return "lora_te"

    def kohya_metadata(self, model: Configs) -> dict[str, str]:
        is_v2 = bool(model.config("unet").get("use_linear_projection"))
        is_v = model.config("scheduler").get("prediction_type") == "v_prediction"
        release = ("v2-768-v" if is_v else "v2-512") if is_v2 else "v1"
        return {
            "modelspec.architecture": f"stable-diffusion-{release}/lora",
            "ss_base_model_version": f"sd_{release[:2]}{'_v' if is_v else ''}",
            "ss_v2": str(is_v2),
        }

    def sections(self, config: Config) -> dict[str, Section]:
        encoder = Section(("cond_stage_model.transformer.",), clip)
        if config.get("use_linear_projection"):  # SD 2
            encoder = Section(("cond_stage_model.model.", "conditioner.embedders.0.model."), open_clip)
        return {"unet": Section((DENOISER, ""), self.original_place), "vae": VAE, "text_encoder": encoder}

    def usual_pipeline(self, denoiser: Shapes) -> str | None:
        return "stable-diffusion-v1-5/stable-diffusion-v1-5" if context_width(denoiser) == 768 else None


SPEC = StableDiffusionSpec()
