"""Updating each block as its gradient arrives trains the weights that updating them together does."""

import re

import pytest
import torch

from tests.engine.test_streaming import assert_same_run
from tests.harness import job_for, master_weights, metrics, on_ranks, train
from tests.train.oracle import batches_of
from tests.train.test_sharding import compile_without_generating_code
from trainer.base.errors import BadInput
from trainer.engine.optimizers import adafactor, adamw8bit, flat
from trainer.engine.optimizers.flat import Update, compiled
from trainer.families.model import family_for
from trainer.train.model import TrainingModel

BLOCKWISE = {"offload_param_device": "cpu", "zero_stage": 0}
ADAFACTOR = {"optimizer": "adafactor", "gradient_checkpointing": True, "adam_weight_decay": 0.1}
EIGHT_BIT = {"use_8bit_adam": True, "stochastic_rounding": True, "mixed_precision": "bf16"}
PREVIEWS = {"validation_prompt": ("sks",), "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}


def assert_same(output, expected, *slots):
    for slot in ("weight", *slots):
        torch.testing.assert_close(master_weights(output, slot), master_weights(expected, slot), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["flux", "sdxl", "qwen-image", "z-image"])
def test_a_run_that_changes_between_the_layouts_equals_a_resident_one(settings, kind):
    job = ADAFACTOR | {"max_train_steps": 5, "max_grad_norm": 1e3}
    resident = train(**settings(kind, "resident", **job))
    train(**settings(kind, **job), stop_at=1)
    train(**settings(kind, **job, **BLOCKWISE), stop_at=4)
    output = train(**settings(kind, **job))
    assert_same(output, resident, "exp_avg_sq_row")
    norms = [[row["grad_norm"] for row in metrics(each)] for each in (output, resident)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


@pytest.mark.families
def test_8bit_adam_resumes_exactly_wherever_its_blocks_lie_and_follows_the_resident_loss(settings):
    job = EIGHT_BIT | PREVIEWS | {"max_train_steps": 6, "validation_steps": 2, "max_grad_norm": 0}
    whole = train(**settings(name="whole", **job, **BLOCKWISE), layout={"streamed_blocks": 1})
    train(**settings(**job, **BLOCKWISE), stop_at=3)
    assert_same(train(**settings(**job, **BLOCKWISE)), whole, "exp_avg_code", "exp_avg_sq_scale")
    resident = train(**settings(name="resident", **job))
    assert [row["loss"] for row in metrics(whole)] == pytest.approx(
        [row["loss"] for row in metrics(resident)], rel=0.02
    )


def round_to_the_nearest():
    flat.dither = adamw8bit.dither = lambda like: flat.DITHER // 2


@pytest.mark.families
def test_8bit_adam_differs_from_a_resident_run_only_in_its_random_draws(settings):
    job = EIGHT_BIT | {"max_train_steps": 4, "max_grad_norm": 1e3, "before": round_to_the_nearest}
    resident = train(**settings(name="resident", **job))
    train(**settings(**job, **BLOCKWISE), stop_at=1)
    train(**settings(**job), stop_at=2)
    output = train(**settings(**job, **BLOCKWISE), layout={"streamed_blocks": 2})
    assert_same(output, resident, "exp_avg_code", "exp_avg_sq_code", "exp_avg_scale", "exp_avg_sq_scale")


@pytest.mark.parametrize("kind", ["krea2"])
def test_previews_and_their_losses_are_a_resident_runs(settings, kind):
    job = ADAFACTOR | PREVIEWS | {"max_train_steps": 2, "max_grad_norm": 0}
    outputs = train(**settings(kind, **job, **BLOCKWISE)), train(**settings(kind, "resident", **job))
    assert assert_same_run(*outputs)
    records = ((each / "samples/previews.jsonl").read_text() for each in outputs)
    losses = [re.findall(r'"fixed_noise_loss": ([\d.]+)', record) for record in records]
    assert losses[0] == losses[1] != []


@pytest.mark.families
def test_compiled_blocks_are_updated_as_resident_ones_are(settings):
    job = ADAFACTOR | {"max_grad_norm": 0, "compile": "on", "before": compile_without_generating_code}
    assert_same(train(**settings(**job, **BLOCKWISE)), train(**settings(name="resident", **job)))


@pytest.mark.parametrize("kind", ["flux3"])
def test_blocks_that_no_step_calls_are_passed_over(settings, kind):
    job = ADAFACTOR | {"max_grad_norm": 1e3, "adam_weight_decay": 0}  # which a resident run would apply to them
    assert_same(train(**settings(kind, **job, **BLOCKWISE)), train(**settings(kind, "resident", **job)))


@pytest.mark.parametrize("kind", ["qwen-2.1", "flux3"])
def test_a_block_that_a_step_calls_twice_is_not_updated_as_its_gradients_arrive(settings, kind):
    job = settings(kind, **ADAFACTOR, **BLOCKWISE)
    assert job_for(**job).layout.streamed_blocks
    with pytest.raises(BadInput, match="one picture in a step"):
        job_for(**job, train_batch_size=2)


def clipped_and_skipped(job):
    """Each unit's gradient norm as the first step's factors recall it, and what a step on NaN then changes."""
    batches = batches_of(job)
    engine = batches._runtime.load_engine(job, TrainingModel(job, family_for(job.model, job.settings)))
    engine.step(1, batches.at(0), {"transformer": 1e-3})
    columns = {each.name: each.values for each in engine.shards() if each.slot == "exp_avg_sq_col"}
    norms = [sum(columns[span.name].sum().item() * span.shape[0] for span in m.spans) ** 0.5 for m in engine.masters]

    before, (batch,) = [each.values.clone() for each in engine.shards()], batches.at(1)
    batch.tensors["target"].fill_(torch.nan)
    engine.step(2, [batch], {"transformer": 1e-3})
    changed = [each.name for each, old in zip(engine.shards(), before, strict=True) if not each.values.equal(old)]
    return norms, changed, engine.scalars()


def test_each_block_is_clipped_by_its_own_norm_and_nan_changes_nothing(settings):
    job = job_for(**settings(**ADAFACTOR, **BLOCKWISE, max_grad_norm=1e-3))
    ((norms, changed, scalars),) = on_ranks(1, clipped_and_skipped, job)
    assert norms == pytest.approx([1e-3] * len(norms), rel=1e-3)
    assert (changed, scalars) == ([], {"updates": 1})


def eager_and_compiled_updates(device):
    """Of slices of flat tensors, with shapes that share a graph and shapes that do not."""
    results = []
    for update in (adafactor._update, compiled(adafactor._update)):
        torch.manual_seed(0)
        weights, factors = torch.randn(4096, device=device), torch.zeros(1024, device=device)
        for count, applied in [(1, False), (1, True), (2, True)]:
            constants = (applied, 0.5, float(count), 0.1 * applied, 1 - 0.01 * applied)
            gradient, start, first = torch.randn(4096, device=device) / applied, 0, 0
            for height, width in [(24, 40), (48, 16), (56, 1)]:
                span, own = slice(start, start + height * width), factors[first : first + height + width].detach()
                matrices = (flat[span].view(height, width).detach() for flat in (weights, gradient))
                update(*matrices, own, Update(*(torch.tensor(each, device=device) for each in constants)))
                start, first = span.stop, first + height + width
        results.append((weights.cpu(), factors.cpu()))
    return results


@pytest.mark.families
def test_adafactors_compiled_update_is_the_eager_one():
    (results,) = on_ranks(1, eager_and_compiled_updates, "cpu")
    torch.testing.assert_close(*results)
