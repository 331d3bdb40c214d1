from typing import Any

import diffusers

from ..miniature import randomised
from ..qwen_edit.miniature import parts
from ..qwen_image import miniature as qwen

KINDS = ("qwen-edit-first",)
PUBLISHED = {"qwen-edit-first": qwen.PUBLISHED["qwen-image"]}


def miniature(kind: str) -> Any:
    return randomised(diffusers.QwenImageEditPipeline(**parts()), kind)
