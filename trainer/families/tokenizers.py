"""The real tokenizer classes with vocabularies of single characters, so that nothing has to be downloaded."""

import re
import string

from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer, Qwen2Tokenizer, T5Tokenizer

_BYTES = sorted(ByteLevel.alphabet())
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def clip_tokenizer(pad_token: str = "<|endoftext|>") -> CLIPTokenizer:
    """SD 2 and the second encoder of SDXL and SD3 pad with "!"."""
    # The end of text comes last, as in the real vocabulary: older configs find it as the largest id.
    tokens = [*_BYTES, *(f"{byte}</w>" for byte in _BYTES), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab=_numbered(tokens), merges=[], pad_token=pad_token, model_max_length=77)


def t5_tokenizer(max_length: int = 512) -> T5Tokenizer:
    characters = string.ascii_letters + string.digits + string.punctuation
    pieces = ["▁", *characters, *(f"▁{character}" for character in characters)]
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -1.0) for piece in pieces)]
    return T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=max_length)


def qwen_tokenizer(max_length: int = 512) -> Qwen2Tokenizer:
    tokenizer = Qwen2Tokenizer(vocab=_numbered([*_BYTES, "<|endoftext|>"]), merges=[], model_max_length=max_length)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    tokenizer.chat_template = _CHAT
    return tokenizer


def template_tokenizer(template: str, max_length: int = 512) -> Qwen2Tokenizer:
    """Each word of the template is one token, as in the real vocabulary: pipelines count them to cut them off."""
    tokenizer = qwen_tokenizer(max_length)
    tokenizer.add_tokens(re.findall(r" ?[A-Za-z]+", re.sub(r"<\|\w+\|>", "", template)))
    return tokenizer


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}
