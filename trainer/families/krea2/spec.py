from collections.abc import Sequence

from ..naming import Config, Place, rename
from ..qwen_image.spec import QwenLatentSpec
from ..spec import ATTENTION, Configs, Saved

NAMES = {
    "img_in": "first",
    "time_embed.linear_1": "tmlp.0",
    "time_embed.linear_2": "tmlp.2",
    "time_mod_proj": "tproj.1",
    "txt_in.norm.weight": "txtmlp.0.scale",
    "txt_in.linear_1": "txtmlp.1",
    "txt_in.linear_2": "txtmlp.3",
    "text_fusion": "txtfusion",
    "transformer_blocks": "blocks",
    "final_layer.norm.weight": "last.norm.scale",
    "final_layer.scale_shift_table": "last.modulation.lin",
    "final_layer": "last",
    "to_([qkv])": r"w\1",
    "to_out.0": "wo",
    "to_gate": "gate",
    "norm_([qk]).weight": r"qknorm.\1norm.scale",
    "ff": "mlp",
    "norm1.weight": "prenorm.scale",
    "norm2.weight": "postnorm.scale",
    "scale_shift_table": "mod.lin",
}
ENDS = (
    "img_in,final_layer.linear,text_fusion.projector,txt_in.linear_1,txt_in.linear_2,"
    "time_embed.linear_1,time_embed.linear_2,time_mod_proj"
)


class Krea2Spec(QwenLatentSpec):
    title = "Krea 2 Raw and Turbo"
    pipeline_class = "Krea2Pipeline"
    denoiser_class = "Krea2Transformer2DModel"
    lora_rate = 3e-4
    saved = Saved(compiled=18.4, fused=29.4, stock=30.5, more_if_trained=4.3)
    defaults = {
        "max_train_steps": 1000,
        "adam_weight_decay": 1e-4,
        "max_sequence_length": 512,
        "num_inference_steps": 28,
        "validation_guidance_scale": 4.5,
        "lora_layers": f"{ATTENTION},to_gate,ff.up,ff.down,{ENDS}",
    }
    distilled = {"num_inference_steps": 8, "validation_guidance_scale": 0.0}

    def text_layers(self, model: Configs) -> Sequence[int]:
        return model.index.get("text_encoder_select_layers") or range(2, 36, 3)

    def original_place(self, name: str, config: Config) -> Place:
        return Place(*rename(name, NAMES), flat=name.startswith("transformer_blocks.") and name.endswith("_table"))


SPEC = Krea2Spec()
