"""However a job is laid out over ranks, it trains the same weights."""

import pytest
import torch

from tests.harness import master_weights, metrics, train
from trainer.miniatures import KINDS

# Adam divides by the gradient's size, so where that is mere rounding noise, a tiny epsilon would amplify it to the rate.
STEADY = {"adam_epsilon": 1e-4}


def assert_same_run(output, reference, tolerance=2e-5):
    torch.testing.assert_close(master_weights(output), master_weights(reference), rtol=0, atol=tolerance)
    for row, expected in zip(metrics(output), metrics(reference), strict=True):
        for key in ("step", "loss", "grad_norm", "lr"):
            assert row[key] == pytest.approx(expected[key], rel=1e-3), key


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_zero3_on_two_ranks_equals_one_plain_process(settings, kind, method):
    job = STEADY | {"method": method, "train_text_encoder": kind != "flux2"}
    plain = train(**settings(kind, "plain", **job, zero_stage=0, train_batch_size=2))
    sharded = train(2, **settings(kind, "sharded", **job, zero_stage=3))
    assert_same_run(sharded, plain)
