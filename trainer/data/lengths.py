"""Say which prompts a text encoder will cut off. `plan` does so too, and transformers' tokenizers import torch."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from .summary import count

log = logging.getLogger(__name__)

_CLIP_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_CLIP_TOKENS = 77
_CHAT_OPENING = 3  # <|im_start|>user and a line end
_NAMED = 3


def warn_of_long_prompts(prompts: Sequence[str], folder: Path, max_sequence_length: int) -> None:
    """`folder` holds one of the model's tokenizers. CLIP's length is fixed, and the others' is the setting."""
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    name = str(config.get("tokenizer_class")).partition("Tokenizer")[0]
    limit = min(_CLIP_TOKENS, config.get("model_max_length", _CLIP_TOKENS)) if name == "CLIP" else max_sequence_length
    room = limit - {"CLIP": 2, "T5": 1}.get(name, _CHAT_OPENING)
    # No token is shorter than a byte, but for T5's first. Most runs end here, with no vocabulary read.
    candidates = [prompt for prompt in prompts if len(prompt.encode()) >= room]
    try:
        tokenizer = _load(folder, name) if candidates else None
    except Exception:  # the library raises nothing narrower. A damaged tokenizer is reported where it is needed.
        return
    if tokenizer is None:
        return
    encodings = tokenizer.encode_batch(candidates, add_special_tokens=False)
    lost = [
        prompt[each.offsets[room][0] :] for prompt, each in zip(candidates, encodings, strict=True) if len(each) > room
    ]
    if lost:
        ends = ", ".join(f'"{shorten(end, 50, placeholder="...")}"' for end in lost[:_NAMED])
        log.warning(
            "%s (%s) reads %d tokens, which cuts off %s. It misses %s.",
            name,
            folder.name,
            limit,
            count(len(lost), "prompt"),
            ends,
        )


def _load(folder: Path, name: str) -> Tokenizer | None:
    if (folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    if name != "CLIP" or not (folder / "merges.txt").exists():
        return None
    tokenizer = Tokenizer(
        models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"), end_of_word_suffix="</w>")
    )
    tokenizer.normalizer = normalizers.Lowercase()
    words = pre_tokenizers.Split(Regex(_CLIP_WORD), behavior="removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return tokenizer
