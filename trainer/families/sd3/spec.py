import math

from ..kohya import JOINT_LAYERS, KohyaScripts
from ..naming import CLIP_L, DENOISER, T5, VAE, Config, Place, Section, clip, rename, stack
from ..spec import JOINT_ATTENTION, Configs, Shapes, Spec

NAMES = {
    "pos_embed.pos_embed": "pos_embed",
    "pos_embed.proj": "x_embedder.proj",
    "time_text_embed.timestep_embedder": "t_embedder",
    "time_text_embed.text_embedder": "y_embedder",
    "linear_1": "mlp.0",
    "linear_2": "mlp.2",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
    "transformer_blocks": "joint_blocks",
    "norm1.linear": "x_block.adaLN_modulation.1",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    **stack("(attn2?).to_q (attn2?).to_k (attn2?).to_v", r"x_block.\1.qkv"),
    **stack("attn.add_q_proj attn.add_k_proj attn.add_v_proj", "context_block.attn.qkv"),
    "(attn2?).norm_([qk])": r"x_block.\1.ln_\2",
    "attn.norm_added_([qk])": r"context_block.attn.ln_\1",
    "(attn2?).to_out.0": r"x_block.\1.proj",
    "attn.to_add_out": "context_block.attn.proj",
    "ff": "x_block.mlp",
    "ff_context": "context_block.mlp",
    "net.0.proj": "fc1",
    "net.2": "fc2",
}


class StableDiffusion3Spec(Spec):
    title = "Stable Diffusion 3 and 3.5"
    pipeline_class = "StableDiffusion3Pipeline"
    sibling_pipelines = ("StableDiffusion3Img2ImgPipeline",)
    denoiser_class = "SD3Transformer2DModel"
    text_encoders = ("text_encoder", "text_encoder_2", "text_encoder_3")
    trainable_text_encoders = ("text_encoder", "text_encoder_2")
    blocks = r"transformer_blocks\.\d+"
    lora_rate = 4e-4
    defaults = {
        "max_train_steps": 500,
        "adam_weight_decay": 1e-4,
        "max_sequence_length": 256,
        "num_inference_steps": 28,
        "validation_guidance_scale": 7.0,
        "weighting_scheme": "logit_normal",
        "precondition_outputs": True,
        "lora_layers": JOINT_ATTENTION,
    }
    kohya_scripts = KohyaScripts(
        lora="sd3_train_network.py",
        full=("sd3_train.py",),
        network_module="networks.lora_sd3",
        lora_layers=JOINT_LAYERS,
        defaults={"weighting_scheme": "none", "timestep_shift": "1", "precondition_outputs": "true"},
        negates_logit_mean=True,
    )

    def activations(self, model: Configs, pixels: int, text_tokens: int, *, frozen: bool) -> tuple[float, float]:
        """A second attention saves half as much again as its block."""
        saved, inputs = super().activations(model, pixels, text_tokens, frozen=frozen)
        config = model.config("transformer")
        return saved * (1 + len(config.get("dual_attention_layers") or ()) / 2 / config["num_layers"]), inputs

    def bytes_to_build(self, shapes: Shapes) -> int:
        """diffusers computes the table of positions in fp64, and holds it twice."""
        return 16 * math.prod(shapes.get("pos_embed.pos_embed", (0,)))

    def original_place(self, name: str, config: Config) -> Place:
        final_norms = ("norm_out.", f"transformer_blocks.{config['num_layers'] - 1}.norm1_context.")
        return Place(*rename(name, NAMES), swapped=name.startswith(final_norms))

    def kohya_metadata(self, model: Configs) -> dict[str, str]:
        config = model.config("transformer")
        release = ("3-5" if config.get("qk_norm") else "3") + ("-large" if config["num_layers"] > 24 else "-medium")
        return {"modelspec.architecture": f"stable-diffusion-{release}/lora", "ss_network_module": "networks.lora_sd3"}

    def sections(self, config: Config) -> dict[str, Section]:
        return {
            "transformer": Section((DENOISER, ""), self.original_place),
            "vae": VAE,
            "text_encoder": CLIP_L,
            "text_encoder_2": Section(("text_encoders.clip_g.transformer.",), clip),
            "text_encoder_3": T5,
        }


SPEC = StableDiffusion3Spec()
