"""A frozen group norm whose statistics keep a whole GPU busy.

torch gives each group of a picture to one multiprocessor, so that a VAE spends two fifths of its time on 32 of them.
The statistics are rounded to the pictures' dtype, as in torch 2.11's CUDA kernel.
"""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def speed_up_group_norms(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.GroupNorm and layer.affine:
            layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def _forward(norm: nn.GroupNorm, pictures: Tensor) -> Tensor:
    return normalised(norm, pictures) if pictures.is_cuda else nn.GroupNorm.forward(norm, pictures)


def normalised(norm: nn.GroupNorm, pictures: Tensor) -> Tensor:
    """To a batch norm, every channel of every picture is one with statistics of its own, which it applies in fp32."""
    count, channels = pictures.shape[:2]
    planes = pictures.contiguous().view(1, count * channels, -1)
    moments = torch.std_mean(planes.view(count * norm.num_groups, -1), dim=1, correction=0)
    deviation, mean = (each.float().repeat_interleave(channels // norm.num_groups) for each in moments)
    weight, bias = (each.float().repeat(count) for each in (norm.weight, norm.bias))
    return F.batch_norm(planes, mean, deviation.square(), weight, bias, eps=norm.eps).view(pictures.shape)
