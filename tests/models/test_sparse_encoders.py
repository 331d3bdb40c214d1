"""The benchmark's models whose text encoders take no room."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import architectures


@pytest.mark.families
def test_only_the_matrices_in_a_text_encoders_layers_are_left_out(tmp_path):
    def tensors(sparse):
        folder = architectures.write("flux2-dev", tmp_path / str(sparse), "cpu", shrink=True, sparse_encoders=sparse)
        files = folder.glob("*/*.safetensors")
        return {f"{file.parent.name}.{name}": value for file in files for name, value in load_file(file).items()}

    whole, sparse = tensors(False), tensors(True)
    holes = {name for name in whole if whole[name].any() and not sparse[name].any()}
    assert holes == {
        name for name in whole if name.startswith("text_encoder.") and "layers." in name and "_proj." in name
    }
    assert all(torch.equal(whole[name], sparse[name]) for name in whole if not name.startswith("text_encoder."))
