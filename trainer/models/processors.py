"""The half of a vision-language model's processor that reads text. The other half would need torchvision."""

from typing import Any

import transformers

from . import Model


class TextProcessor:
    def __init__(self, model: Model, component: str) -> None:
        """tokenizer.json is taken as it stands: Mistral's names Llama's class, which splits words in Llama's way."""
        config = model.config(component)
        named = getattr(transformers, str(config.get("tokenizer_class")).removesuffix("Fast"), None)
        side = config.get("padding_side", getattr(named, "padding_side", "right"))
        self.tokenizer = transformers.TokenizersBackend.from_pretrained(
            model.folder(component), padding_side=side, local_files_only=True
        )

    def __call__(self, text: list[str], **options: Any) -> Any:
        return self.tokenizer(text, **options)

    def apply_chat_template(self, chats: list[Any], **options: Any) -> Any:
        """Unlike a tokenizer, a processor makes a batch even of a single chat."""
        return self.tokenizer.apply_chat_template(chats if isinstance(chats[0], list) else [chats], **options)
