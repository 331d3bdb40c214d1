"""Prompts of different lengths in one micro-batch, as prior preservation and captions make them."""

import pytest
import torch

from tests.harness import master_weights, train


@pytest.mark.parametrize("kind", ["qwen-image", "qwen-2.1", "flux3"])  # one masks, and two call once for each
def test_zero3_on_pairs_equals_a_plain_run(settings, tmp_path, kind):
    job = {"max_train_steps": 2, "rank": 2, "adam_epsilon": 1e-3, "with_prior_preservation": True}
    job |= {"class_data_dir": str(tmp_path / "class"), "class_prompt": "a toy", "num_class_images": 2}
    plain = train(**settings(kind, "plain", **job, zero_stage=0, train_batch_size=2))
    sharded = train(2, **settings(kind, "sharded", **job, zero_stage=3))
    torch.testing.assert_close(master_weights(sharded), master_weights(plain), rtol=0, atol=1e-5)
