"""An fp8 base is as exact for small weights as for large ones."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness import master_weights, train
from trainer.engine.quantised import decode, encode


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("deviation", [20, 0.02, 0.005, 0.002])
def test_the_error_does_not_depend_on_the_size_of_the_weights(deviation, dtype):
    weights = (deviation * torch.randn(2**16, generator=torch.Generator().manual_seed(0))).to(dtype)
    weights[:256] = 0
    error = (decode(*encode(weights)).float() - weights).norm() / weights.float().norm()
    assert error == pytest.approx(0.026, abs=0.002)  # three bits of mantissa


def test_a_loras_gradient_survives_small_value_weights(settings, miniature, tmp_path):
    """Values shrink and their output layers grow, which leaves the model's function as it was."""
    folder = shutil.copytree(miniature("flux"), tmp_path / "model")
    (file,) = (folder / "transformer").glob("*.safetensors")
    factors = {"to_v.": 1 / 256, "add_v_proj.": 1 / 256, "to_out.0.weight": 256, "to_add_out.weight": 256}
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        for part, factor in factors.items():
            tensor *= factor if name.startswith("transformer_blocks") and part in name else 1
    save_file(tensors, file)

    def gradient(name, **options):
        job = settings(name=name, pretrained_model_name_or_path=str(folder), rank=4, max_train_steps=1, **options)
        moments = master_weights(train(**job, max_grad_norm=0), "exp_avg")
        return torch.cat([moments[name].flatten() for name in sorted(moments)])

    exact = gradient("exact")
    assert 0 < (gradient("fp8", fp8_base=True) - exact).norm() < 0.25 * exact.norm()
