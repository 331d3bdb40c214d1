from ..kohya import JOINT_LAYERS, KohyaScripts
from ..naming import CLIP_L, T5, Config, Place, Section, rename, stack
from ..spec import JOINT_ATTENTION, Configs, Saved, Shapes, Spec
from . import xlabs

ENDS = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    r"\w+_embed.timestep_embedder": "time_in",
    r"\w+_embed.guidance_embedder": "guidance_in",
    r"\w+_embed.text_embedder": "vector_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    r"(\w+_stream_modulation\w*).linear": r"\1.lin",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}
DOUBLE = {
    "transformer_blocks": "double_blocks",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    **stack("attn.to_q attn.to_k attn.to_v", "img_attn.qkv"),
    **stack("attn.add_q_proj attn.add_k_proj attn.add_v_proj", "txt_attn.qkv"),
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "ff": "img_mlp",
    "ff_context": "txt_mlp",
    "(net.0.proj|linear_in)": "0",
    "(net.2|linear_out)": "2",
}
SINGLE = {
    "single_transformer_blocks": "single_blocks",
    "norm.linear": "modulation.lin",
    **stack("attn.to_q attn.to_k attn.to_v proj_mlp", "linear1"),
    "attn.to_qkv_mlp_proj": "linear1",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "(proj_out|attn.to_out)": "linear2",
}


class TwoStreamSpec(Spec):
    """Double blocks and then single ones, under the names that Black Forest Labs gives them in all its models."""

    blocks = r"(single_)?transformer_blocks\.\d+"
    packing = 2
    other_lora_schemes = (xlabs.place,)

    def original_place(self, name: str, config: Config) -> Place:
        table = {"transformer_blocks": DOUBLE, "single_transformer_blocks": SINGLE}.get(name.partition(".")[0], ENDS)
        return Place(*rename(name, table), swapped=name.startswith("norm_out."))


class FluxSpec(TwoStreamSpec):
    title = "FLUX.1 dev and schnell"
    pipeline_class = "FluxPipeline"
    sibling_pipelines: tuple[str, ...] = ("FluxImg2ImgPipeline",)
    denoiser_class = "FluxTransformer2DModel"
    text_encoders = ("text_encoder", "text_encoder_2")
    trainable_text_encoders = ("text_encoder",)
    takes_guidance = True
    saved = Saved(fused=14.1, more_if_trained=4.7)
    is_fused = True
    defaults = {
        "max_train_steps": 1000,
        "adam_weight_decay": 1e-4,
        "max_sequence_length": 512,
        "num_inference_steps": 28,
        "validation_guidance_scale": 3.5,
        "lora_layers": f"{JOINT_ATTENTION},ff.net.0.proj,ff.net.2,ff_context.net.0.proj,ff_context.net.2",
    }
    distilled = {"max_sequence_length": 256, "num_inference_steps": 4, "validation_guidance_scale": 0.0}
    kohya_scripts = KohyaScripts(
        lora="flux_train_network.py",
        full=("flux_train.py",),
        network_module="networks.lora_flux",
        lora_layers=f"{JOINT_LAYERS},norm.linear,proj_mlp,proj_out",
        defaults={"guidance_scale": "3.5", "weighting_scheme": "none"},
        model_type="flux",
        takes_timestep_sampling=True,
    )

    def is_distilled(self, model: Configs) -> bool:
        return not model.config("transformer").get("guidance_embeds", False)

    def kohya_metadata(self, model: Configs) -> dict[str, str]:
        return {
            "modelspec.architecture": f"flux-1-{'schnell' if self.is_distilled(model) else 'dev'}/lora",
            "ss_base_model_version": "flux1",
            "ss_network_module": "networks.lora_flux",
        }

    def sections(self, config: Config) -> dict[str, Section]:
        return super().sections(config) | {"text_encoder": CLIP_L.unexported(), "text_encoder_2": T5}

    def usual_pipeline(self, denoiser: Shapes) -> str | None:
        if "vector_in.in_layer.weight" in denoiser and "double_blocks.0.img_attn.qkv.weight" in denoiser:
            return f"black-forest-labs/FLUX.1-{'dev' if 'guidance_in.in_layer.weight' in denoiser else 'schnell'}"
        return None

    def takes_extra_channels(self, denoiser: Shapes) -> bool:
        return "vector_in.in_layer.weight" in denoiser and denoiser.get("img_in.weight", (0,))[-1] > 64


SPEC = FluxSpec()
