"""The group norm that a VAE has on a GPU, against torch's in fp64."""

import pytest
import torch
from torch import nn

from trainer.models.group_norm import normalised


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 8, 6, 10), (3, 8, 6, 10), (2, 8, 60)], ids=str)
@torch.no_grad()
def test_it_is_as_exact_as_its_dtype(dtype, shape):
    """The values are so large that their variance would overflow in fp16."""
    torch.manual_seed(0)
    norm = nn.GroupNorm(4, 8, eps=1e-6)
    norm.weight.normal_(), norm.bias.normal_()
    pictures = (1000 * (torch.randn(shape) + torch.randn(shape[:2] + (1,) * (len(shape) - 2)))).to(dtype)
    ours = normalised(norm.to(dtype), pictures.mT.contiguous().mT)
    expected = norm.double()(pictures.double())
    assert ours.dtype == dtype
    assert (ours - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()
