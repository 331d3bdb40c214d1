from typing import Any

import diffusers
import transformers

from ..krea2 import miniature as krea2
from ..miniature import TOKENS, VAE, randomised, vae
from ..tokenizers import qwen_tokenizer
from .spec import LAYERS

KINDS = ("flux3", "flux3-distilled")
PUBLISHED = {
    "flux3-klein": dict(
        transformer={}, vae=dict(VAE, latent_channels=32), text_encoder=krea2.PUBLISHED["krea2"]["text_encoder"]
    )
}


def miniature(kind: str) -> Any:
    is_distilled, tokenizer = kind == "flux3-distilled", qwen_tokenizer(TOKENS)
    pipeline = diffusers.Flux3DistilledModularPipeline() if is_distilled else diffusers.Flux3ModularPipeline()
    pipeline.update_components(
        transformer=diffusers.Flux3Transformer2DModel(
            in_channels=16,
            cond_in_channels=16,
            num_layers=1,
            num_single_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            axes_dims_rope=(4, 4, 4, 4),
            joint_attention_dim=len(LAYERS) * 8,
            flow_map=is_distilled,
        ),
        vae=vae(diffusers.AutoencoderKLFlux2),
        text_encoder=transformers.Qwen3VLForConditionalGeneration(krea2.qwen3_vl(max(LAYERS) + 1, len(tokenizer))),
        # Qwen's own needs torchvision. Given only text, either hands it to the tokenizer.
        tokenizer=transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(), tokenizer, chat_template=tokenizer.chat_template
        ),
    )
    for name in pipeline.pretrained_component_names:  # so that the index is true even where it is saved alone
        pipeline.config[name][2]["subfolder"] = name
    krea2.damp(randomised(pipeline, kind).text_encoder)
    return pipeline
