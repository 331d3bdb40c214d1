"""The UNet's kernels against torch's operations in fp64. Without a GPU, Triton's interpreter runs them."""

import diffusers
import pytest
import torch
import torch.nn.functional as F

from tests.harness import interpret_triton, on_ranks
from trainer.families.miniature import unet

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def kernels_and_references(device, dtype):
    """With several tiles each way, of which the last are ragged, and groups that lie across their edges."""
    if device == "cpu":
        interpret_triton()
    from trainer.families.fused.geglu import geglu
    from trainer.families.fused.group_norm import group_norm
    from trainer.families.fused.layer_norm import add_and_norm

    def answers(function, *inputs):
        output = function()
        gradient = torch.arange(output.numel(), device=device).sin().view(output.shape).to(dtype).to(output.dtype)
        return output.detach(), *torch.autograd.grad(output, inputs, gradient, materialize_grads=True)

    torch.manual_seed(0)
    norm = torch.nn.GroupNorm(4, 80, eps=0.1, device=device, dtype=dtype)
    drawn = (torch.randn(shape) + 1 for shape in [(2, 80, 11, 13), (2, 80), (3, 7, 240), (80,), (80,)])
    pictures, shift, halves, weight, bias = (torch.nn.Parameter(each.to(device, dtype)) for each in drawn)
    norm.weight, norm.bias = weight, bias

    def exact(x):
        return F.group_norm(x, 4, weight.double(), bias.double(), norm.eps)

    layer_norm = torch.nn.LayerNorm(80, eps=0.1).requires_grad_(False)
    layer_norm.weight, layer_norm.bias = (torch.nn.Parameter(each.detach(), False) for each in (weight, bias))
    tokens, branch = (torch.nn.Parameter((torch.randn(2, 80, 3) + 1).to(device, dtype).mT) for _ in range(2))

    def beside_its_norm(x):
        return torch.cat([x, F.layer_norm(x, [80], weight.double(), bias.double(), layer_norm.eps)])

    pairs = [
        (lambda: torch.cat(add_and_norm(layer_norm, tokens)), lambda: beside_its_norm(tokens.double()), tokens),
        (
            lambda: torch.cat(add_and_norm(layer_norm, tokens, branch)),
            lambda: beside_its_norm(tokens.double() + branch),
            *(tokens, branch),
        ),
        (lambda: group_norm(norm, pictures), lambda: exact(pictures.double()), pictures, weight, bias),
        (
            lambda: group_norm(norm, pictures, shift, silu=True),
            lambda: F.silu(exact(pictures.double() + shift[:, :, None, None])),
            *(pictures, shift, weight, bias),
        ),
        (lambda: geglu(halves), lambda: halves[..., :120].double() * F.gelu(halves[..., 120:].double()), halves),
    ]
    return [
        (ours.double().cpu(), expected.double().cpu())
        for kernel, reference, *inputs in pairs
        for ours, expected in zip(answers(kernel, *inputs), answers(reference, *inputs), strict=True)
    ]


def assert_kernels_are_right(device, dtype):
    (pairs,) = on_ranks(1, kernels_and_references, device, dtype)
    for ours, expected in pairs:
        assert (ours - expected).norm() < TOLERANCES[dtype] * expected.norm()


def test_the_kernels_have_torchs_outputs_and_gradients(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert_kernels_are_right("cpu", torch.float32)


def fused_processors(changes):
    from trainer.families.sdxl.fused import fuse

    usual = unet(cross_attention_dim=8, use_linear_projection=True)
    fuse(denoiser := diffusers.UNet2DConditionModel.from_config(usual.config, **changes))
    return {type(each).__module__.partition(".")[0] for each in denoiser.attn_processors.values()}


@pytest.mark.parametrize(
    ("changes", "library"),
    [
        ({}, "trainer"),
        ({"mid_block_type": "UNetMidBlock2D"}, "trainer"),
        ({"mid_block_type": "UNetMidBlock2DSimpleCrossAttn"}, "diffusers"),
        ({"resnet_time_scale_shift": "scale_shift"}, "diffusers"),
    ],
    ids=str,
)
def test_a_unet_that_is_built_in_another_way_is_left_alone(changes, library):
    assert on_ranks(1, fused_processors, changes) == [{library}]
