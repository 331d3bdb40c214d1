"""The full-size architectures, on the meta device and as toys."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import architectures
from benchmarks.architectures import FAMILY
from tests.families.stock import PROMPTS, Stock, family_of
from trainer.families import SPECS

DENOISER_PARAMETERS = {
    "sd15": 859_520_964,
    "sdxl": 2_567_463_684,
    "sd35": 2_243_171_520,
    "flux": 11_901_408_320,
    "flux2-klein": 3_875_544_576,
}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("kind", architectures.ARCHITECTURES)
def test_blocks_hold_most_of_the_published_parameters(kind, tmp_path):
    spec = SPECS[FAMILY[kind]]
    denoiser = architectures.empty(kind, spec.denoiser)
    blocks = [module for path, module in denoiser.named_modules() if path and spec.block_of(path) == path]

    assert sum(map(count, blocks)) == sum(p.numel() for name, p in denoiser.named_parameters() if spec.block_of(name))
    assert sum(map(count, blocks)) > 0.9 * count(denoiser)
    assert family_of(architectures.write(kind, tmp_path, "meta")).settings.resolution == (
        512 if kind == "sd15" else 1024
    )


@pytest.mark.parametrize(("kind", "parameters"), DENOISER_PARAMETERS.items())
def test_denoisers_have_the_published_number_of_parameters(kind, parameters):
    assert count(architectures.empty(kind, SPECS[FAMILY[kind]].denoiser)) == parameters


@pytest.mark.parametrize(
    ("kind", "billions"),
    [
        ("z-image", 6.2),
        ("qwen-image", 20.4),
        ("flux2-dev", 32.2),
        ("chroma", 8.9),
        ("krea2", 12.8),
        ("qwen-2.1", 7.1),
        ("flux3-klein", 5.5),
    ],
)
def test_denoisers_have_the_advertised_size(kind, billions):
    assert round(count(architectures.empty(kind, "transformer")) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("kind", "component", "parameters"),
    [
        ("sd15", "vae", 83_653_863),
        ("flux", "vae", 83_819_683),
        ("sd15", "text_encoder", 123_060_480),
        ("sdxl", "text_encoder_2", 694_659_840),
        ("flux", "text_encoder_2", 4_762_310_656),
        ("flux2-klein", "text_encoder", 4_022_468_096),
        ("qwen-image", "text_encoder", 8_292_166_656),
        ("flux2-dev", "text_encoder", 24_011_361_280),
        ("krea2", "text_encoder", 4_437_815_808),
    ],
)
def test_encoders_have_the_published_number_of_parameters(kind, component, parameters):
    assert count(architectures.empty(kind, component)) == parameters


@pytest.mark.parametrize("kind", architectures.ARCHITECTURES)
def test_the_stock_pipeline_loads_every_written_tensor_and_runs(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(architectures, "SHARD_BYTES", 100_000)
    stock = Stock.load(architectures.write(kind, tmp_path, "cpu", shrink=True))

    assert stock.family.model.family == FAMILY[kind]
    for component in architectures.ARCHITECTURES[kind]:
        files = (tmp_path / component).glob("*.safetensors")
        written = {name.removeprefix("text_model."): t for file in files for name, t in load_file(file).items()}
        network = getattr(stock.pipeline, component)
        for name, parameter in network.named_parameters():
            assert torch.equal(parameter, written[name.removeprefix("text_model.")].float()), name
    picture = stock.run(prompt=PROMPTS[0], height=64, width=64, num_inference_steps=1)
    assert picture.std() > 0
