from collections import Counter

import pytest
import torch

from tests.families.kinds import KINDS
from tests.families.stock import Stock
from trainer.families import miniature as miniatures


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("kind", KINDS)
def test_a_miniature_is_the_same_every_time_and_leaves_the_global_generator_alone(miniature, kind, tmp_path):
    before = torch.manual_seed(123).get_state()
    assert contents(miniatures.build(kind, tmp_path)) == contents(miniature(kind))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_miniature_trains_at_32_px_and_has_every_block_twice(miniature, kind):
    stock = Stock.load(miniature(kind))
    spec, modules = stock.family.spec, dict(stock.denoiser.named_modules())
    blocks = Counter(type(module) for path, module in modules.items() if path and spec.block_of(path) == path)
    assert stock.family.settings.resolution == 32
    assert min(blocks.values()) >= 2
