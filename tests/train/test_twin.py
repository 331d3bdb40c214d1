"""Previews on a Turbo twin, against the twin's stock pipeline with the exported LoRA."""

import shutil

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

from tests.harness import job_for, master_weights, train
from tests.train.oracle import draw, stock_pipeline
from trainer.base.errors import BadInput
from trainer.base.seeds import derive_seed

PREVIEWS = {"validation_prompt": ["sks toy"], "num_validation_images": 1, "dino_model": "none", "clip_model": "none"}
FLAG = "preview_model_name_or_path"


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, {}), (2, {"zero_stage": 3}), (1, {"frozen_codec": "int8", "streamed_blocks": 2})], ids=str
)
@pytest.mark.parametrize("kind", ["z-image"])
def test_previews_are_the_twins_and_training_is_as_without(settings, miniature, tmp_path, kind, ranks, layout):
    turbo = shutil.copytree(miniature("z-image-turbo"), tmp_path / "turbo")
    shutil.copytree(miniature(kind) / "text_encoder", turbo / "text_encoder", dirs_exist_ok=True)  # as twins share it
    job = PREVIEWS | {"rank": 4, "seed": 0, "max_train_steps": 2, "learning_rate": 1e-2}
    job |= {"zero_stage": layout["zero_stage"]} if "zero_stage" in layout else {"layout": layout}
    output = train(ranks, **settings(kind, **job, **{FLAG: str(turbo)}))
    assert_close(master_weights(output), master_weights(train(ranks, **settings(kind, "plain", **job))), rtol=0, atol=0)

    if "frozen_codec" in layout:  # which rounds, so the twin's own run is the measure
        twin = settings(kind, "twin", **job, pretrained_model_name_or_path=str(turbo), num_inference_steps=8)
        preview, expected = (Image.open(min(each.glob("samples/*/*.png"))) for each in (output, train(**twin)))
    else:
        pipeline, preview = stock_pipeline(turbo), Image.open(max(output.glob("samples/*/*.png")))
        pipeline.load_lora_weights(output, weight_name="pytorch_lora_weights.safetensors")
        fast = {"num_inference_steps": 8, "guidance_scale": 0.0, "output_type": "pil"}
        expected = draw(pipeline, "sks toy", derive_seed(0, "preview", 0), **fast)
    assert np.abs(np.asarray(preview, int) - np.asarray(expected)).max() <= 1


def test_what_is_no_twin_is_refused(settings, miniature):
    for twin, changes, cause in [
        ("flux-schnell", {}, "different layers"),
        ("sd", {}, "different layers"),
        ("flux", {}, "not a distilled model"),
        ("flux-schnell", {"method": "full"}, "previews a LoRA"),
    ]:
        with pytest.raises(BadInput, match=cause):
            job_for(**settings(**PREVIEWS | {"method": "lora", FLAG: str(miniature(twin))} | changes))
