"""Whole runs in the precisions that a GPU uses, for the families with a quirk there."""

import math

import numpy as np
import pytest
from PIL import Image

from tests.harness import metrics, train


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("sdxl", "fp16"),  # its VAE overflows
        ("sd3", "bf16"),  # its table of positions is a buffer
        ("flux2", "bf16"),  # so are the statistics of its latents
        ("qwen-image", "bf16"),  # its table of positions is complex
        ("qwen-2.1", "bf16"),  # its pictures have transparency
        ("qwen-edit", "fp16"),  # its text encoder takes pixels, and its pipeline casts them for the VAE
        ("flux3", "bf16"),  # its queries and keys are normalised in fp32
        ("flux3-distilled", "fp16"),  # its pipeline has no guider
        ("chroma", "bf16"),  # its mask is added to the scores
        ("krea2", "bf16"),  # its norms compute in fp32
    ],
)
def test_losses_are_finite_and_previews_are_not_blank(settings, kind, precision):
    previews = {"validation_prompt": ("sks toy",), "num_validation_images": 1}
    unscored = {"dino_model": "none", "clip_model": "none"}
    output = train(**settings(kind, rank=2, mixed_precision=precision, **previews, **unscored))

    assert [math.isfinite(row["loss"]) for row in metrics(output)] == [True] * 3
    pictures = [np.array(Image.open(file)) for file in output.glob("samples/step-*/*.png")]
    assert pictures
    assert all(picture.std() > 10 for picture in pictures)
