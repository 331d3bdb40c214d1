"""Previews and class images, made by the sharded model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.harness import master_weights, metrics, train
from tests.train.oracle import draw, stock_pipeline
from trainer.base.seeds import derive_seed

UNSCORED = {"dino_model": "none", "clip_model": "none"}
SHARDED_LORA = {"zero_stage": 3, "train_text_encoder": True, "rank": 4, "lora_dropout": 0.2}
ROUNDED = {"mixed_precision": "bf16", "use_8bit_adam": True, "stochastic_rounding": True}
WATCHED = {
    "fewer-pictures-than-ranks": ("flux", 2, 1, SHARDED_LORA | {"use_ema": True}),
    "more-pictures-than-ranks": ("sd", 2, 3, SHARDED_LORA),
    "zero2": ("flux", 2, 1, {"zero_stage": 2, "use_ema": True, "mixed_precision": "bf16"}),
    "no-master-weights": ("flux", 1, 1, ROUNDED | {"use_ema": True}),
}


@pytest.mark.families
@pytest.mark.parametrize("case", WATCHED)
def test_previews_show_what_is_exported_and_leave_the_training_as_it_was(settings, miniature, case):
    kind, ranks, pictures, job = WATCHED[case]
    job = job | {"max_train_steps": 4, "learning_rate": 1e-2}
    previews = UNSCORED | {"validation_prompt": ("sks toy",), "validation_steps": 3, "num_validation_images": pictures}
    watched = train(ranks, **settings(kind, "watched", **job, **previews))
    unwatched = train(ranks, **settings(kind, "unwatched", **job))
    for slot in ("weight", "ema") if "use_ema" in job else ("weight",):
        torch.testing.assert_close(master_weights(watched, slot), master_weights(unwatched, slot), rtol=0, atol=0)
    assert len({file.parent for file in (watched / "samples").glob("*/*")}) == 3  # steps 0, 3 and 4

    pipeline = stock_pipeline(miniature(kind) if "rank" in job else watched)
    if "rank" in job:
        pipeline.load_lora_weights(watched)
    is_bf16 = "mixed_precision" in job
    pipeline.to(torch.bfloat16 if is_bf16 else torch.float32)
    exported = draw(pipeline, "sks toy", derive_seed(0, "preview", 0), output_type="pil")
    shown = np.asarray(Image.open(watched / "samples/step-000004/0-0.png")).astype(int)
    assert np.abs(shown - np.asarray(exported)).max() <= (15 if is_bf16 else 1)


def test_class_images_are_the_base_models_and_are_made_only_once(settings, miniature, tmp_path):
    folder = tmp_path / "class images"
    job = {"with_prior_preservation": True, "class_prompt": "a toy", "class_data_dir": str(folder), "zero_stage": 3}
    first = train(2, **settings("sd", "first", **job, num_class_images=3, prior_loss_weight=0.5))

    base = stock_pipeline(miniature("sd"))
    for number in range(3):
        seed = derive_seed(0, "class image", "a toy", number)
        made = np.asarray(Image.open(folder / f"class-{seed:016x}.png")).astype(int)
        assert np.abs(made - np.asarray(draw(base, "a toy", seed, output_type="pil"))).max() <= 1
    for row in metrics(first):
        assert row["loss"] == pytest.approx(row["instance_loss"] + 0.5 * row["prior_loss"])

    def stamps():
        return {file.name: file.stat().st_mtime_ns for file in Path(folder).iterdir()}

    before = stamps()
    again = train(2, **settings("sd", "again", **job, num_class_images=3, prior_loss_weight=0.5))
    assert stamps() == before
    torch.testing.assert_close(master_weights(again), master_weights(first), rtol=0, atol=0)
    train(**settings("sd", "more", **job, num_class_images=4, max_train_steps=1))
    assert len(stamps()) == 4
    assert stamps().items() > before.items()
