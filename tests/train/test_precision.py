"""Low precision loses no updates, and a run that is not training says so."""

import math

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import master_weights, metrics, train
from trainer.base.errors import Failure
from trainer.train.model import TrainingModel


def movement(output, base):
    start = load_file(base / "transformer" / "diffusion_pytorch_model.safetensors")
    trained = master_weights(output)
    return torch.cat([(trained[f"transformer.{name}"].float() - value).flatten() for name, value in start.items()])


@pytest.mark.parametrize(("precision", "stage"), [("bf16", 0), ("bf16", 3), ("fp16", 2)])
def test_updates_far_below_the_precision_of_the_weights_track_fp32(settings, miniature, precision, stage):
    job = {"learning_rate": 1e-6, "max_train_steps": 4, "before": start_at_a_workable_scale}
    exact = movement(train(**settings(name="fp32", **job)), miniature("flux"))
    output = train(**settings(**job, mixed_precision=precision, zero_stage=stage))
    moved = movement(output, miniature("flux"))
    assert moved.norm().item() == pytest.approx(exact.norm().item(), rel=0.05)
    assert torch.cosine_similarity(moved, exact, dim=0) > 0.9


def start_at_a_workable_scale():
    from trainer.engine import plain
    from trainer.plan import deepspeed

    plain.INITIAL_LOSS_SCALE = deepspeed.INITIAL_LOSS_SCALE = 2.0**8


def poison(steps):
    losses, calls = TrainingModel.losses, iter(range(1, 1000))
    TrainingModel.losses = lambda self, batch: losses(self, batch) * (math.nan if next(calls) in steps else 1)


def poison_every_step():
    poison(range(1000))


def poison_the_second_step():
    start_at_a_workable_scale()
    poison({2})


@pytest.mark.parametrize(("stage", "steps", "message"), [(0, 50, "10 steps in a row"), (3, 3, "at any step")])
def test_a_run_whose_gradients_are_never_finite_fails_and_exports_nothing(settings, tmp_path, stage, steps, message):
    with pytest.raises(Failure, match=message):
        train(**settings(zero_stage=stage, max_train_steps=steps), before=poison_every_step)
    assert not (tmp_path / "output" / "model_index.json").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"mixed_precision": "fp16"},
        {"mixed_precision": "fp16", "zero_stage": 3},
        {"mixed_precision": "bf16", "zero_stage": 2},
        {"use_8bit_adam": True},
        {"optimizer": "adafactor"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_one_overflow_is_skipped_and_halves_the_loss_scale(settings, options):
    from trainer.train.checkpoints import open_checkpoint

    job = settings(**options, checkpointing_steps=1, checkpoints_total_limit=3)
    output = train(**job, before=poison_the_second_step)
    first, skipped, last = (open_checkpoint(str(output / f"checkpoint-{step}")) for step in (1, 2, 3))
    name = "transformer.proj_out.weight"
    assert torch.equal(first.read(name, 0, 64), skipped.read(name, 0, 64))
    assert not torch.equal(first.read(name, 0, 64), last.read(name, 0, 64))
    assert all(weights.isfinite().all() for weights in master_weights(output).values())
    assert last.manifest.scalars["updates"] == 2
    assert last.manifest.scalars.get("loss_scale") == (2**7 if options.get("mixed_precision") == "fp16" else None)
    assert [row["loss"] is not None and math.isfinite(float(row["loss"])) for row in metrics(output)] == [1, 0, 1]


@pytest.mark.parametrize("trade", [{"fp8_base": True}, {"fp8_matmul": True, "mixed_precision": "bf16"}], ids=str)
def test_fp8_follows_the_exact_loss(settings, trade):
    job = {
        "rank": 4,
        "max_train_steps": 8,
        "learning_rate": 1e-2,
        "mixed_precision": trade.get("mixed_precision", "no"),
    }
    exact = [row["loss"] for row in metrics(train(**settings(name="exact", **job)))]
    lean = [row["loss"] for row in metrics(train(**settings(**job | trade)))]
    assert lean == pytest.approx(exact, rel=0.1)
    assert lean != exact


@pytest.mark.families
def test_summing_32_gradients_in_bf16_costs_less_than_computing_them_in_bf16(settings):
    """ZeRO accumulates in bf16, and stage 0 in fp32. docs/precision.md has the figures, which `-s` prints."""

    def gradient(name, **options):
        job = settings(name=name, max_train_steps=1, gradient_accumulation_steps=32, max_grad_norm=0, **options)
        moments = master_weights(train(**job), "exp_avg")  # after one step, a tenth of the gradient
        return torch.cat([moments[name].flatten() for name in sorted(moments)])

    exact, plain = gradient("fp32"), gradient("bf16", mixed_precision="bf16")
    of_computing = (plain - exact).norm() / exact.norm()
    for stage in (1, 2, 3):
        of_summing = (gradient(f"zero{stage}", mixed_precision="bf16", zero_stage=stage) - plain).norm() / plain.norm()
        print(f"stage {stage}: summing {of_summing:.2%}, computing {of_computing:.2%}")
        assert 0 < of_summing < of_computing
