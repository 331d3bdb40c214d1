"""Language models as text encoders: the part that is needed, and prompts that keep their own lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .objectives import Tensors


def up_to(encoder: Any, layer: int | None = None) -> nn.Module:
    """Without head and vision tower, and no deeper than it takes to give that layer's states."""
    decoder = encoder.get_decoder()
    if layer is not None and layer < len(decoder.layers):
        del decoder.layers[layer:]
        decoder.norm = nn.Identity()  # the last layer's states are given normalised, and this one was not the last
    return decoder


def hidden_states(encoder: Any, tokens: Tensors) -> tuple[Tensor, ...]:
    """The embeddings and then each layer's output, of the whole encoder or of its part."""
    return encoder.get_decoder()(**tokens, output_hidden_states=True, use_cache=False).hidden_states


def padded(rows: Sequence[Tensors]) -> Tensors:
    """Pad to the longest prompt. A mask rules out flash attention, so `<key>_mask` is there only if lengths differ."""
    batch = {}
    for key in rows[0]:
        batch[key] = pad_sequence([row[key] for row in rows], batch_first=True)
        lengths = torch.tensor([len(row[key]) for row in rows])
        if lengths.min() < lengths.max():
            batch[f"{key}_mask"] = torch.arange(batch[key].shape[1]) < lengths[:, None]
    return batch


def apart(rows: Sequence[Tensors]) -> Tensors:
    """As `<key>/<index>`, for a denoiser that padding would disturb."""
    return {f"{key}/{index}": value for index, row in enumerate(rows) for key, value in row.items()}


def masked_embeddings(text: Tensors, negative: Tensors) -> Tensors:
    """Both conditionings as the pipelines that mask their prompts take them."""
    arguments = {}
    for name, each in {"prompt_embeds": text, "negative_prompt_embeds": negative}.items():
        states = each["states"]
        arguments[name] = states
        arguments[f"{name}_mask"] = each.get("states_mask", states.new_ones(states.shape[:2], dtype=torch.bool))
    return arguments
