from collections.abc import Sequence

from ..naming import Config, Place, rename
from ..spec import ATTENTION, Configs, Saved, Shapes, Spec

LAYERS = range(4, 33, 4)
ORIGINAL = {
    "x_embedders": "emb_in",
    "context_embedder": "txt_in",
    "timestep_embedder": "time_in",
    "target_timestep_embedder": "ref_time_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    r"(\w+_stream_modulations\.\w+).linear": r"\1.lin",
    "norm_out.linear": "final_layer.image.adaLN_modulation.1",
    "proj_out": "final_layer.image.linear",
    "mode_blocks": "content_mode_blocks",
    "single_transformer_blocks": "single_blocks",
    "attn.to_([qkv])": r"\1_proj",
    "attn.to_out.0": "attn_out",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "ff.linear_(in|out)": r"mlp_\1",
}


class Flux3KleinSpec(Spec):
    title = "FLUX.3 klein"
    pipeline_class = "Flux3ModularPipeline"
    sibling_pipelines = ("Flux3DistilledModularPipeline",)
    skipped_steps = ("prompt_upsampler",)
    own_scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 6.93}
    denoiser_class = "Flux3Transformer2DModel"
    vae_class = "AutoencoderKLFlux2"
    blocks = r"(mode_blocks\.\w+|txt_mode_blocks|single_transformer_blocks)\.\d+"
    packing = 2
    has_fixed_shapes = pads_prompts = False
    predicts_batches = False
    draws_batches = False
    reference_frames = tuple(range(-1, -11, -1))
    saved = Saved(fused=19.8, stock=22.0, more_if_trained=6.0)
    defaults = {
        "max_train_steps": 500,
        "adam_weight_decay": 1e-4,
        "max_sequence_length": 480,
        "num_inference_steps": 50,
        "validation_guidance_scale": 3.5,
        "lora_layers": ATTENTION,
    }
    distilled = {"num_inference_steps": 16, "validation_guidance_scale": 1.0}

    def text_layers(self, model: Configs) -> Sequence[int]:
        return LAYERS

    def is_distilled(self, model: Configs) -> bool:
        return model.config("transformer").get("flow_map", False)

    def pipeline_of(self, model: Configs) -> str:
        return self.sibling_pipelines[0] if self.is_distilled(model) else self.pipeline_class

    def operations_per_value(self, model: Configs, pixels: int, text_tokens: int, blocks: int) -> tuple[float, float]:
        """A token passes only one of the three stacks of early blocks."""
        passed = blocks - 2 * model.config("transformer")["num_layers"]
        return super().operations_per_value(model, pixels, text_tokens, passed)

    def original_place(self, name: str, config: Config) -> Place:
        return Place(*rename(name, ORIGINAL), swapped=name.startswith("norm_out."))

    def usual_pipeline(self, denoiser: Shapes) -> str | None:
        if "early_stream_modulations.image.lin.weight" not in denoiser:
            return None
        return f"black-forest-labs/flux-3-image-klein{'' if 'ref_time_in.in_layer.weight' in denoiser else '-base'}"


SPEC = Flux3KleinSpec()
