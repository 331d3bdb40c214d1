from typing import Any

import diffusers
import transformers

from ..krea2.miniature import ROTARY, qwen3_vl
from ..miniature import RESOLUTION, randomised
from ..qwen_image.model import CLOSING
from ..tokenizers import template_tokenizer
from .model import SYSTEM

KINDS = ("qwen-2.1",)
QWEN3_8B = dict(intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, rope_parameters=ROTARY)
PUBLISHED: dict[str, dict[str, dict[str, Any]]] = {
    "qwen-2.1": dict(
        transformer={}, vae={}, text_encoder=dict(text_config=QWEN3_8B, vision_config=dict(out_hidden_size=4096))
    )
}
CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content[0].text }}<|im_end|>\n{% endfor %}"
)


def miniature(kind: str) -> Any:
    tokenizer = template_tokenizer(SYSTEM + CLOSING)
    tokenizer.add_tokens(["<|image_pad|>"])
    tokenizer.chat_template = CHAT
    vae: Any = diffusers.AutoencoderKLQwenImage21(
        base_dim=4,
        decoder_base_dim=4,
        z_dim=4,
        dim_mult=[2] * 5,  # the pipeline takes every VAE to shrink by 16
        num_res_blocks=1,
        latents_mean=[0.5, -0.7, 0.1, 1.3],
        latents_std=[3.2, 1.4, 0.8, 2.1],
    )
    vae.register_to_config(sample_size=RESOLUTION)
    pipeline = diffusers.QwenImage21Pipeline(
        transformer=diffusers.QwenImage21Transformer2DModel(
            in_channels=4,
            out_channels=4,
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            axes_dims_rope=(4, 6, 6),
            context_in_dim=8,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9
        ),
        vae=vae,
        text_encoder=transformers.Qwen3VLForConditionalGeneration(qwen3_vl(2, len(tokenizer))),
        # Qwen's own needs torchvision. Given only text, either hands it to the tokenizer.
        processor=transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(), tokenizer, chat_template=CHAT, image_token="<|image_pad|>"
        ),
    )
    return randomised(pipeline, kind)
