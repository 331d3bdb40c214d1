import pytest
import torch

from trainer.base.errors import Stopped
from trainer.engine import exchange


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_hold_the_nearest_average_and_a_stop_restores_both(monkeypatch, dtype):
    monkeypatch.setattr(exchange, "PIECE", 300)
    before = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    weights, average = before[0].to(dtype, copy=True), before[1].clone()
    with pytest.raises(Stopped), exchange.exchanged(weights, average):
        assert torch.equal(weights, before[1].to(dtype))
        raise Stopped("in mid-preview")
    assert torch.equal(weights, before[0].to(dtype)) and torch.equal(average, before[1])
