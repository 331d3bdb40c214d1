import torch
from torch import nn

from trainer.engine.fp8 import use_fp8_products


def test_an_outlier_costs_other_tokens_and_channels_no_precision():
    torch.manual_seed(0)
    layer = nn.Linear(64, 32).requires_grad_(False).bfloat16()
    layer.weight[0] *= 1e5
    tokens = torch.randn(2, 8, 64).bfloat16()
    tokens[0, 0] *= 1e5
    gradient = 1e-9 * torch.randn(2, 8, 32).bfloat16()

    def passes():
        output = layer(tokens.requires_grad_())
        return output[1, :, 1:].float(), torch.autograd.grad(output, tokens, gradient)[0].float()

    exact = passes()
    use_fp8_products([layer])
    for found, expected in zip(passes(), exact, strict=True):
        assert 0 < (found - expected).norm() < 0.06 * expected.norm()
    with torch.no_grad():
        assert torch.equal(layer(tokens)[1, :, 1:].float(), exact[0])
