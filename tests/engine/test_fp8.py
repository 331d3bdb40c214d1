from types import SimpleNamespace

import torch
from torch import nn

from trainer.engine.fp8 import use_fp8_products


def test_an_outlier_costs_other_tokens_and_channels_no_precision():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(64, 32)).requires_grad_(False).bfloat16()
    weight = block[0].weight
    weight[0] *= 1e5
    tokens = torch.randn(2, 8, 64).bfloat16()
    tokens[0, 0] *= 1e5
    gradient = 1e-9 * torch.randn(2, 8, 32).bfloat16()

    def passes():
        output = block(tokens.requires_grad_())
        return output[1, :, 1:].float(), torch.autograd.grad(output, tokens, gradient)[0].float()

    exact = passes()
    (layer,) = use_fp8_products("unet", nn.ModuleList([block]), lambda path: path[:1])
    stored = SimpleNamespace(read=lambda name, start, stop: {"unet.0.0.weight": weight}[name].flatten()[start:stop])
    layer.load(stored, weight.device, {})
    for found, expected in zip(passes(), exact, strict=True):
        assert 0 < (found - expected).norm() < 0.06 * expected.norm()
