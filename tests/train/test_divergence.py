"""Broken weights are never exported, and never cost the last checkpoint that works."""

import math
from functools import partial

import pytest

from tests.harness import metrics, train
from trainer.base.errors import Failure
from trainer.train.schedule import Rates


def steps_in(output):
    return sorted(int(folder.name.partition("-")[2]) for folder in output.glob("checkpoint-*"))


def blow_up_at(step):
    """One update is so large that the weights stay finite, and the loss after it is not."""
    rates = Rates.__call__
    Rates.__call__ = lambda self, now: {name: 1e20 if now == step else rate for name, rate in rates(self, now).items()}


@pytest.mark.parametrize(("steps", "cause"), [(1, "loss is not finite"), (4, "at the last step"), (20, "in a row")])
def test_a_diverged_lora_is_not_exported_and_a_lower_rate_then_works(settings, tmp_path, steps, cause):
    job = settings(rank=2, max_train_steps=steps, checkpointing_steps=1)
    with pytest.raises(Failure, match=f"{cause}.*Lower --learning_rate"):
        train(**job | {"learning_rate": 1e20})
    assert not list((tmp_path / "output").rglob("*.safetensors"))
    assert all(math.isfinite(row["loss"]) for row in metrics(train(**job | {"max_train_steps": 2})))


@pytest.mark.parametrize(("ranks", "stage", "limit", "last"), [(1, 0, 1, 20), (2, 3, 2, 6), (1, 0, 1, 4)])
def test_the_last_good_checkpoint_survives_and_the_run_goes_on_from_it(settings, tmp_path, ranks, stage, limit, last):
    job = settings(rank=2, zero_stage=stage, checkpointing_steps=1, checkpoints_total_limit=limit)
    with pytest.raises(Failure, match="goes on from checkpoint-3"):
        train(ranks, before=partial(blow_up_at, 4), **job | {"max_train_steps": last})
    assert steps_in(tmp_path / "output")[-1] == 3

    output = train(ranks, **job | {"max_train_steps": 5})
    assert [row["step"] for row in metrics(output) if row["loss"] is not None] == [1, 2, 3, 4, 5]
    assert steps_in(output) == [4, 5][-limit:]


def test_broken_weights_that_a_stop_has_saved_can_be_gone_back_from(settings):
    job = settings(rank=2, checkpointing_steps=2, max_train_steps=8)
    train(before=partial(blow_up_at, 3), stop_at=4, **job)
    with pytest.raises(Failure, match="add --resume_from_checkpoint checkpoint-2"):
        train(**job)
    output = train(**job, resume_from_checkpoint="checkpoint-2")
    assert [row["step"] for row in metrics(output) if row["loss"] is not None] == list(range(1, 9))
