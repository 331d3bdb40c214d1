"""Each update rule against its reference implementation, sharded and resumed."""

from functools import partial

import prodigyopt
import pytest
import torch
import transformers

from tests.harness import job_for, master_weights, metrics, on_ranks, train
from tests.train.oracle import stock_pipeline, textbook_run
from tests.train.test_precision import movement
from trainer.engine.optimizers.flat import store

BOTH = {"train_text_encoder": True, "adam_weight_decay": 0.1, "max_train_steps": 4}


@pytest.mark.families
def test_adafactor_keeps_its_factoring_at_every_stage(settings):
    job = BOTH | {"optimizer": "adafactor", "text_encoder_lr": 3e-4, "global_batch_size": 3}
    reference = partial(transformers.Adafactor, lr=1.0, relative_step=False, scale_parameter=False, weight_decay=0.1)
    expected, _ = on_ranks(1, textbook_run, job_for(**settings(**job, train_batch_size=3)), reference)[0]
    # Attention ignores the bias of its keys. Its gradient is rounding noise, which Adafactor scales up to the rate.
    expected = {name: value for name, value in expected.items() if not name.endswith("k_proj.bias")}

    # Three ranks, so that shards begin in the middle of rows. The run changes its layout at every step.
    for step, (ranks, stage) in enumerate([(3, 3), (3, 2), (1, 0), (3, 0)], 1):
        output = train(ranks, **settings(**job | {"max_train_steps": step}, zero_stage=stage))
    trained = master_weights(output)
    torch.testing.assert_close({name: trained[name] for name in expected}, expected, rtol=0, atol=2e-5)
    assert master_weights(output, "exp_avg_sq_row")["transformer.proj_out.weight"].shape == (16,)


def test_prodigy_follows_its_package_through_a_restart(settings):
    job = settings(**BOTH, optimizer="prodigy", learning_rate=1.0, text_encoder_lr=1.0, adam_epsilon=1e-4)
    reference = partial(prodigyopt.Prodigy, eps=1e-4, weight_decay=0.1, use_bias_correction=True, safeguard_warmup=True)
    expected, _ = on_ranks(1, textbook_run, job_for(**job), reference)[0]
    train(**job, stop_at=2)
    torch.testing.assert_close(master_weights(train(**job)), expected, rtol=0, atol=2e-7)


@pytest.mark.families
def test_8bit_adam_tracks_fp32_adam_with_and_without_master_weights(settings, miniature):
    job, base = {"max_train_steps": 12, "learning_rate": 1e-3, "mixed_precision": "bf16"}, miniature("flux")
    exact = train(**settings(name="exact", **job))
    for name, options in {
        "sharded": {"zero_stage": 3},
        "rounded": {"stochastic_rounding": True},
    }.items():
        lean = train(**settings(name=name, **job, **options, use_8bit_adam=True))
        assert [row["loss"] for row in metrics(lean)] == pytest.approx([row["loss"] for row in metrics(exact)], rel=0.1)
        assert torch.cosine_similarity(movement(lean, base), movement(exact, base), dim=0) > 0.9


@pytest.mark.families
def test_rounding_at_random_is_the_same_on_every_replica_and_after_a_restart(settings):
    job = {"use_8bit_adam": True, "stochastic_rounding": True, "mixed_precision": "bf16", "max_train_steps": 4}
    whole = train(2, **settings(name="whole", **job))
    train(2, **settings(**job), stop_at=2)  # saves each weight from one replica, and restores it to both
    resumed = train(2, **settings(**job))
    for slot in ("weight", "exp_avg_code", "exp_avg_sq_scale"):
        torch.testing.assert_close(master_weights(resumed, slot), master_weights(whole, slot), rtol=0, atol=0)


def test_8bit_state_means_the_same_on_another_number_of_ranks(settings):
    job = {"use_8bit_adam": True, "global_batch_size": 6}
    saved = master_weights(train(3, **settings(**job, zero_stage=3, max_train_steps=1)), "exp_avg_scale")
    exact = train(**settings(name="exact", train_batch_size=6, max_train_steps=1))
    for name, moment in master_weights(exact, "exp_avg").items():
        largest = torch.stack([block.abs().max() for block in moment.flatten().split(256)])
        torch.testing.assert_close(saved[name], largest, rtol=1e-2, atol=1e-7)


def test_rounding_at_random_keeps_updates_that_bf16_would_drop():
    torch.manual_seed(0)
    weights = torch.tensor([1.0, -1.0], dtype=torch.bfloat16).repeat(20_000, 1)
    for _ in range(100):
        store(weights, weights.float() + 1e-4)
    torch.testing.assert_close(weights.float().mean(0), torch.tensor([1.01, -0.99]), rtol=0, atol=3e-4)


def test_the_moving_average_is_sharded_and_exported(settings, miniature):
    from trainer.train.checkpoints import open_checkpoint

    job = settings(use_ema=True, ema_decay=0.25, zero_stage=3, checkpointing_steps=1, checkpoints_total_limit=3)
    output, name = train(2, **job), "transformer.proj_out.weight"
    average = stock_pipeline(miniature("flux")).transformer.proj_out.weight.detach().flatten()
    for step, decay in {1: 2 / 11, 2: 0.25, 3: 0.25}.items():
        weights = open_checkpoint(str(output / f"checkpoint-{step}")).read(name, 0, len(average))
        average = decay * average + (1 - decay) * weights
    torch.testing.assert_close(stock_pipeline(output).transformer.proj_out.weight.detach().flatten(), average)
