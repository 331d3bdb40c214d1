"""A run goes on from AdamW's moments in 8 bits with those in fp32, and the reverse."""

from functools import partial

import pytest
import torch

from tests.harness import job_for, log_to, master_weights, train

MOMENTS = ("exp_avg", "exp_avg_sq")
STANDING_STILL = {"adam_beta1": 1 - 2**-23, "adam_beta2": 1 - 2**-23, "max_grad_norm": 1e-9, "max_train_steps": 3}
"""A last step that saves the moments as it found them."""
BLOCKWISE = {"offload_param_device": "cpu", "zero_stage": 0}
OFFLOADED = {"offload_optimizer_device": "cpu", "zero_stage": 2}


def by_the_manual(output, moment):
    """A code is the square root of a value's share of the largest of its 256, or the second moment's fourth root."""
    codes, scales = (master_weights(output, f"{moment}_{part}") for part in ("code", "scale"))
    largest, power = (127, 2) if moment == "exp_avg" else (255, 4)
    shares = {name: each.sign() * (each.double().abs() / largest) ** power for name, each in codes.items()}
    return {
        name: (share.flatten() * scales[name].repeat_interleave(256)[: share.numel()]).view_as(share).float()
        for name, share in shares.items()
    }


def in_small_pieces():
    """And without the step's random rounding, which now and then moves a code that fp32 has slightly missed."""
    from trainer.engine.optimizers import adamw8bit
    from trainer.train.checkpoints import moments

    moments.PIECE, adamw8bit._round = 512, torch.round


def test_a_streamed_run_goes_on_under_deepspeeds_offload_with_the_same_moments(settings):
    output = train(**settings(**BLOCKWISE, max_train_steps=2, global_batch_size=2, train_batch_size=2))
    before = [by_the_manual(output, moment) for moment in MOMENTS]
    train(2, **settings(**OFFLOADED, **STANDING_STILL, global_batch_size=2), before=in_small_pieces)
    for moment, expected in zip(MOMENTS, before, strict=True):
        for name, values in master_weights(output, moment).items():
            assert (values - expected[name]).norm() <= 1e-3 * expected[name].norm() + 1e-12, name


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, BLOCKWISE), pytest.param(2, {"use_8bit_adam": True, "zero_stage": 3}, marks=pytest.mark.families)],
    ids=str,
)
def test_moments_in_fp32_are_rounded_to_8_bits(settings, ranks, layout):
    output = train(**settings(max_train_steps=2))
    before = [master_weights(output, moment) for moment in MOMENTS]
    train(ranks, **settings(**layout, **STANDING_STILL), before=in_small_pieces)
    for moment, expected in zip(MOMENTS, before, strict=True):
        for name, values in by_the_manual(output, moment).items():
            assert (values - expected[name]).abs().max() <= 0.009 * expected[name].abs().max() + 1e-12, name


def test_a_change_of_form_is_announced(settings, tmp_path):
    train(**settings(max_train_steps=1))
    train(**settings(use_8bit_adam=True, max_train_steps=2), before=partial(log_to, tmp_path / "log"))
    assert "AdamW's moments were in fp32, and are converted to 8 bits." in (tmp_path / "log").read_text()


def test_moments_keep_their_form_where_a_layout_allows_it(settings):
    train(**settings(use_8bit_adam=True, max_train_steps=1))
    assert job_for(**settings(zero_stage=2)).layout.eight_bit_adam
    assert not job_for(**settings(**OFFLOADED)).layout.eight_bit_adam
