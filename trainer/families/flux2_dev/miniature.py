from typing import Any

import diffusers
import transformers
from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE

from ..miniature import LANGUAGE_MODEL, TOKENS, VAE, randomised, vae
from ..tokenizers import qwen_tokenizer

KINDS = ("flux2-dev",)
MISTRAL_24B = dict(hidden_size=5120, intermediate_size=32768, num_hidden_layers=40, head_dim=128, vocab_size=131072)
ROTARY = {"rope_type": "default", "rope_theta": 1e9}
PUBLISHED: dict[str, dict[str, dict[str, Any]]] = {
    "flux2-dev": dict(
        transformer={},
        vae=dict(VAE, latent_channels=32),
        text_encoder=dict(
            text_config=dict(MISTRAL_24B, model_type="mistral", sliding_window=None, rope_parameters=ROTARY),
            tie_word_embeddings=False,
        ),
    )
}
CHAT = "{% for message in messages %}<|im_start|>{{ message.content[0].text }}<|im_end|>{% endfor %}"


def miniature(kind: str) -> Any:
    tokenizer = qwen_tokenizer(TOKENS)
    tokenizer.add_tokens([SYSTEM_MESSAGE])  # spelled out, it would leave the prompt no room
    tokenizer.chat_template = CHAT
    config = transformers.Mistral3Config(
        text_config=dict(LANGUAGE_MODEL, model_type="mistral", num_hidden_layers=32, vocab_size=len(tokenizer)),
        vision_config=dict(
            hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=2, image_size=8
        ),
        tie_word_embeddings=False,
    )
    pipeline = diffusers.Flux2Pipeline(
        transformer=diffusers.Flux2Transformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            axes_dims_rope=(4, 4, 4, 4),
            joint_attention_dim=3 * 8,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=vae(diffusers.AutoencoderKLFlux2),
        text_encoder=transformers.Mistral3ForConditionalGeneration(config),
        tokenizer=tokenizer,
    )
    return randomised(pipeline, kind)
