"""The transformer's pass over one unpadded prompt and one picture, laid out from their shapes alone.

diffusers' own finds the layout in a mask, for which it waits on the GPU and walks every token in Python.
"""

from typing import Any

import torch
from torch import Tensor


def forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: list[list[tuple[int, int, int]]],
    img_mask: Tensor,
    return_dict: bool = True,
    **options: Any,
) -> Any:
    if return_dict or len(img_shapes[0]) > 1 or any(options.get(name) is not None for name in _OTHER_LAYOUTS):
        inputs = hidden_states, encoder_hidden_states, timestep, img_shapes, img_mask
        return type(model).forward(model, *inputs, return_dict=return_dict, **options)
    length, (_, rows, columns) = encoder_hidden_states.shape[1], img_shapes[0][0]
    tokens = torch.cat([model.txt_in(encoder_hidden_states), model.img_in(hidden_states)], dim=1)
    order = torch.arange(tokens.shape[1], device=tokens.device)
    rotary = _rotary(model.pos_embed, order, length, rows, columns)
    time, is_picture = timestep.to(tokens.dtype), None
    if model.config.causal_condition:  # the prompt is modulated as if there were no noise
        time, is_picture = torch.cat([time, time.new_zeros(1)]), order >= length
    embedded = model.time_text_embed(time, tokens)
    modulation = model.modulation(embedded)
    for block in model.transformer_blocks:
        tokens = block(tokens, modulation, rotary, target_token_mask=is_picture, segments=[(0, length, True)])
    return (model.proj_out(model.norm_out(tokens, embedded, is_picture)),)


_OTHER_LAYOUTS = ("encoder_hidden_states_mask", "kv_cache")


def _rotary(rope: Any, order: Tensor, length: int, rows: int, columns: int) -> Tensor:
    """The prompt runs along all three axes. The picture is the frame after it, centred on the other two."""
    place, is_text = order - length, order < length
    picture: Any = length, place // columns - (rows + 1) // 2, place % columns - (columns + 1) // 2
    angles = []
    for position, width in zip(picture, rope.axes_dim, strict=True):
        frequencies = 1 / rope.theta ** (torch.arange(0, width, 2, device=order.device) / width)
        angles.append(torch.outer(torch.where(is_text, order, position), frequencies))
    joined = torch.cat(angles, dim=1)
    return torch.polar(torch.ones_like(joined), joined)
