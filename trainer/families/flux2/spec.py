from collections.abc import Sequence

from ..flux.spec import TwoStreamSpec
from ..spec import JOINT_ATTENTION, Configs, Saved


class Flux2KleinSpec(TwoStreamSpec):
    title = "FLUX.2 klein"
    pipeline_class = "Flux2KleinPipeline"
    denoiser_class = "Flux2Transformer2DModel"
    vae_class = "AutoencoderKLFlux2"
    reference_frames = tuple(range(10, 101, 10))
    saved = Saved(compiled=16.2, fused=20.7, stock=24.1, more_if_trained=4.9, more_in_fp8=4.0)
    defaults = {
        "max_train_steps": 500,
        "adam_weight_decay": 1e-4,
        "max_sequence_length": 512,
        "num_inference_steps": 50,
        "validation_guidance_scale": 4.0,
        "lora_layers": f"{JOINT_ATTENTION},attn.to_qkv_mlp_proj,attn.to_out",
    }
    distilled = {"num_inference_steps": 4, "validation_guidance_scale": 1.0}

    def text_layers(self, model: Configs) -> Sequence[int]:
        return 9, 18, 27


SPEC = Flux2KleinSpec()
