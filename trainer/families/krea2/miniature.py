from typing import Any

import diffusers
import transformers

from ..miniature import LANGUAGE_MODEL, QWEN3_4B, TOKENS, randomised
from ..qwen_image.miniature import film_vae
from ..qwen_image.model import CLOSING, OPENING
from ..tokenizers import template_tokenizer

KINDS = ("krea2", "krea2-turbo")
ROTARY = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
VISION = dict(depth=24, hidden_size=1024, intermediate_size=4096, out_hidden_size=2560)
PUBLISHED: dict[str, dict[str, dict[str, Any]]] = {
    "krea2": dict(
        transformer={},
        vae={},
        text_encoder=dict(
            text_config=dict(QWEN3_4B, rope_parameters=ROTARY),
            vision_config=dict(VISION, deepstack_visual_indexes=[5, 11, 17]),
        ),
    )
}


def qwen3_vl(layers: int, vocabulary: int) -> transformers.Qwen3VLConfig:
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=8, patch_size=2)
    return transformers.Qwen3VLConfig(
        text_config=dict(LANGUAGE_MODEL, num_hidden_layers=layers, vocab_size=vocabulary),
        vision_config=dict(vision, num_position_embeddings=4, deepstack_visual_indexes=[0]),
    )


def damp(encoder: Any) -> None:
    """Or so many random layers would magnify rounding."""
    for layer in encoder.get_decoder().layers:
        for output in (layer.self_attn.o_proj, layer.mlp.down_proj):
            output.weight.data *= 0.1


def miniature(kind: str) -> Any:
    """Raw reads the published layers, as the full-size model takes its model_index.json. Turbo names others."""
    layers = (1, 3, 4) if kind == "krea2-turbo" else tuple(range(2, 36, 3))
    tokenizer = template_tokenizer(OPENING + CLOSING, TOKENS)
    pipeline = diffusers.Krea2Pipeline(
        transformer=diffusers.Krea2Transformer2DModel(
            in_channels=16,
            num_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            attention_head_dim=16,
            axes_dims_rope=(4, 6, 6),
            intermediate_size=64,
            timestep_embed_dim=32,
            text_hidden_dim=8,
            num_text_layers=len(layers),
            text_num_attention_heads=2,
            text_num_key_value_heads=2,
            text_intermediate_size=16,
            num_layerwise_text_blocks=1,
            num_refiner_text_blocks=1,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
        vae=film_vae(),
        text_encoder=transformers.Qwen3VLModel(qwen3_vl(max(layers) + 2, len(tokenizer))),
        tokenizer=tokenizer,
        text_encoder_select_layers=layers,
        is_distilled=kind == "krea2-turbo",
    )
    damp(randomised(pipeline, kind).text_encoder)
    for name, parameter in pipeline.transformer.named_parameters():
        if "norm" in name:
            parameter.data -= 1  # its norms add the 1 themselves
    return pipeline
