"""However a job is laid out over ranks, it trains the weights that a textbook loop would."""

from functools import partial

import pytest
import torch

from tests.families.kinds import FIRST_KINDS, spec_of
from tests.harness import job_for, master_weights, metrics, on_ranks, train
from tests.train.oracle import draw, stock_pipeline, textbook_run, with_weights

# Adam divides by the gradient's size. Where that is mere rounding noise, a tiny epsilon would amplify it to the rate.
STEADY = {"adam_epsilon": 1e-4}
RECIPE = STEADY | {
    "train_text_encoder": True,
    "text_encoder_lr": 3e-4,
    "lr_scheduler": "cosine",
    "lr_warmup_steps": 2,
    "max_train_steps": 4,
    "adam_weight_decay": 0.5,
}


def assert_same_weights(output, expected):
    torch.testing.assert_close(master_weights(output), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("kind", [*FIRST_KINDS, "sd2-v"])
def test_zero3_equals_one_plain_process_and_stock_diffusers_reproduces_it(settings, monkeypatch, kind, method):
    monkeypatch.setenv("PATH", "")  # so no compiler and no ninja
    job = STEADY | {
        "train_text_encoder": bool(spec_of(kind).trainable_text_encoders),
        "max_train_steps": 2,
        "learning_rate": 1e-2,
    }
    if method == "lora":
        job |= {"rank": 4, "lora_alpha": 16}
    plain = train(**settings(kind, "plain", **job, zero_stage=0, train_batch_size=2))
    sharded = train(2, **settings(kind, "sharded", **job, zero_stage=3))

    trained = master_weights(sharded)
    torch.testing.assert_close(trained, master_weights(plain), rtol=0, atol=1e-4)
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in metrics(sharded)] == pytest.approx([row[key] for row in metrics(plain)], rel=1e-3)

    resolved = job_for(**settings(kind, "unused", **job))
    base = stock_pipeline(resolved.model.path)
    before = draw(base)
    if method == "lora":
        base.load_lora_weights(sharded)
    exported = draw(base if method == "lora" else stock_pipeline(sharded))
    torch.testing.assert_close(exported, draw(with_weights(resolved, trained)), rtol=0, atol=1e-4)
    assert (exported - before).abs().max() > 1e-2


@pytest.fixture(scope="module")
def textbook(miniature, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("textbook")
    job = job_for(
        pretrained_model_name_or_path=str(miniature("flux")),
        instance_data_dir=str(photos),
        instance_prompt="a photo of sks toy",
        output_dir=str(folder / "output"),
        work_dir=str(folder),
        learning_rate=1e-3,
        train_batch_size=4,
        **RECIPE,
    )
    return on_ranks(1, textbook_run, job, partial(torch.optim.AdamW, eps=1e-4, weight_decay=0.5))[0]


def compile_without_generating_code():
    """The same tracing, guards and autograd as with Inductor, whose C++ would take a minute to build."""
    torch.compile = partial(torch.compile, backend="aot_eager", fullgraph=True)


LAYOUTS = {
    "plain": (1, {"zero_stage": 0, "train_batch_size": 2}),
    "replicated": (2, {"zero_stage": 0, "gradient_checkpointing": True}),
    "zero1": (2, {"zero_stage": 1}),
    "zero2": (2, {"zero_stage": 2}),
    "zero2-offload": (2, {"zero_stage": 2, "offload_optimizer_device": "cpu", "train_batch_size": 2}),
    "zero3-four-ranks": (4, {"zero_stage": 3, "layout": {"keep_gathered": True}}),
    "zero3-two-nodes": (4, {"zero_stage": 3, "layout": {"keep_gathered": False, "node_ranks": 2}}),
    "zero3-offload": (2, {"zero_stage": 3, "offload_optimizer_device": "cpu", "offload_param_device": "cpu"}),
    "zero3-regathered": (2, {"zero_stage": 3, "layout": {"keep_gathered": False, "recompute": 0.5}}),
    "zero3-compiled": (
        1,
        {
            "zero_stage": 3,
            "compile": "on",
            "layout": {"keep_gathered": False, "recompute": 0.5},
            "before": compile_without_generating_code,
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_follows_the_textbook_at_the_same_global_batch(settings, textbook, layout):
    ranks, options = LAYOUTS[layout]
    output = train(ranks, **settings(**RECIPE, **options, global_batch_size=4))
    weights, losses = textbook
    assert_same_weights(output, weights)
    assert [row["loss"] for row in metrics(output)] == pytest.approx(losses, rel=1e-4)
    assert [row["lr"] for row in metrics(output)] == pytest.approx([0, 5e-4, 1e-3, 5e-4])
    assert [row["text_encoder_lr"] for row in metrics(output)] == pytest.approx([0, 1.5e-4, 3e-4, 1.5e-4])
