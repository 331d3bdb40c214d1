from typing import Any

import diffusers
import transformers

from ..miniature import randomised
from ..qwen_image import miniature as qwen
from ..tokenizers import template_tokenizer
from .model import CLOSING, OPENING, PICTURE

KINDS = ("qwen-edit",)
PUBLISHED = {"qwen-edit": qwen.PUBLISHED["qwen-image"] | {"transformer": dict(zero_cond_t=True)}}
MARKS = {"image": "<|image_pad|>", "vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


def parts(**transformer: Any) -> dict[str, Any]:
    tokenizer = template_tokenizer(OPENING + PICTURE + CLOSING)
    tokenizer.add_special_tokens({"extra_special_tokens": list(MARKS.values())})
    tokenizer.init_kwargs["image_token"] = MARKS["image"]
    tokenizer._set_model_specific_special_tokens({"image_token": MARKS["image"]})
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()}
    made = qwen.untrained(tokenizer, **ids).components
    made["transformer"] = type(made["transformer"]).from_config(made["transformer"].config, **transformer)
    # Qwen's own needs torchvision, for films. This one does the same with pictures.
    processor = transformers.PaddleOCRVLProcessor(transformers.Qwen2VLImageProcessorPil(), tokenizer)
    return made | {"processor": processor}


def miniature(kind: str) -> Any:
    """As 2511, which modulates its references as if there were no noise."""
    return randomised(diffusers.QwenImageEditPlusPipeline(**parts(zero_cond_t=True)), kind)
