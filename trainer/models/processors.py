"""As much of a vision-language model's processor as pipelines use. transformers' own would need torchvision."""

import re
from functools import cached_property
from typing import Any

import transformers
from PIL.Image import Image

from . import Model
from .layout import read_json

PICTURE = "<|image_pad|>"


class Processor:
    def __init__(self, model: Model, component: str) -> None:
        """tokenizer.json is taken as it stands: Mistral's names Llama's class, which splits words in Llama's way."""
        self._folder, config = model.folder(component), model.config(component)
        named = getattr(transformers, str(config.get("tokenizer_class")).removesuffix("Fast"), None)
        side = config.get("padding_side", getattr(named, "padding_side", "right"))
        self.tokenizer = transformers.TokenizersBackend.from_pretrained(
            self._folder, padding_side=side, local_files_only=True
        )
        if (file := self._folder / "chat_template.json").is_file():  # a processor's own, which tokenizers do not read
            self.tokenizer.chat_template = read_json(file).get("chat_template")

    def __call__(self, text: list[str], images: list[Image] | None = None, **options: Any) -> Any:
        """Pictures as Qwen2.5-VL takes them: each one's mark in the text is repeated for each of its tokens."""
        if not images:
            return self.tokenizer(text, **options)
        pixels = self._pictures(images, return_tensors="pt")
        counts = iter((pixels.image_grid_thw.prod(1) // self._pictures.merge_size**2).tolist())
        text = [re.sub(re.escape(PICTURE), lambda _: PICTURE * next(counts), each) for each in text]
        return transformers.BatchFeature({**self.tokenizer(text, **options), **pixels})

    @cached_property
    def _pictures(self) -> Any:
        return transformers.Qwen2VLImageProcessorPil.from_pretrained(self._folder, local_files_only=True)

    def apply_chat_template(self, chats: list[Any], **options: Any) -> Any:
        """Unlike a tokenizer, a processor makes a batch even of a single chat."""
        return self.tokenizer.apply_chat_template(chats if isinstance(chats[0], list) else [chats], **options)
