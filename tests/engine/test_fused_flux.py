"""Our Flux blocks against diffusers' own. Without a GPU, Triton's interpreter runs the kernels."""

from types import SimpleNamespace
from unittest.mock import patch

import diffusers
import peft
import pytest
import torch

from tests.harness import interpret_triton, on_ranks
from trainer.engine.fp8 import use_fp8_products
from trainer.engine.units import logical_name

ADAPTED = ["to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"]
LORAS = {
    "full": None,
    "lora": {"target_modules": ADAPTED, "lora_alpha": 12, "rank_pattern": {"to_k": 2}},
    "aligned rank": {"target_modules": ADAPTED, "r": 8},
    "as compiled": {"target_modules": ADAPTED},
    "all layers": {"target_modules": "all-linear"},
    "dora": {"target_modules": ADAPTED, "use_dora": True},
    "fp8": {"target_modules": ADAPTED},
    "dropout": {"target_modules": ADAPTED, "lora_dropout": 0.5},
    "some layers": {"target_modules": ["to_q", "to_v", "proj_out"]},
}


def flux_for(case):
    """Three heads, so that the kernels' tile has a row to spare."""
    sizes = {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "joint_attention_dim": 8}
    flux = diffusers.FluxTransformer2DModel(1, 8, 8, 1, 1, num_attention_heads=3, pooled_projection_dim=8, **sizes)
    for name, parameter in flux.named_parameters():
        if ".attn.norm_" in name:
            parameter.detach().uniform_(0.5, 2)
    if LORAS[case]:
        peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False, **{"r": 4} | LORAS[case]), flux)
    if case == "fp8":
        weights = {logical_name("flux", name): weight.flatten() for name, weight in flux.named_parameters()}
        for layer in use_fp8_products("flux", flux, lambda path: path.startswith("single_")):
            layer.load(
                SimpleNamespace(read=lambda name, start, stop: weights[name][start:stop]), torch.device("cpu"), {}
            )
    return flux


def stock_and_fused(case, batch):
    interpret_triton()
    from trainer.families.flux.fused import fuse

    def passes():
        torch.manual_seed(1)
        picture, text, pooled = (torch.randn(batch, *shape, requires_grad=True) for shape in [(3, 8), (2, 8), (8,)])
        output = flux(picture, text, pooled, torch.rand(batch), 9 * torch.rand(3, 3), 9 * torch.rand(2, 3)).sample
        trained = [parameter for parameter in flux.parameters() if parameter.requires_grad]
        return output.detach(), *torch.autograd.grad(output.sin().sum(), [picture, *trained])

    torch.manual_seed(0)
    flux = flux_for(case)
    stock = passes()
    fuse(flux)
    with patch("torch.compiler.is_compiling", return_value=case == "as compiled"):
        return stock, passes(), {type(each).__module__ for each in flux.attn_processors.values()}


@pytest.mark.parametrize(("case", "batch"), [*((case, 2) for case in LORAS), ("full", 1), ("lora", 1)])
def test_fused_blocks_have_the_output_and_gradients_of_the_stock_ones(monkeypatch, case, batch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    ((stock, fused, processors),) = on_ranks(1, stock_and_fused, case, batch)
    assert processors == {"trainer.families.fused.attention"}
    torch.testing.assert_close(fused, stock, rtol=1e-4, atol=1e-4 if case == "fp8" else 1e-5)
