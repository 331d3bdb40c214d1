"""From a photo to the export to the stock pipeline, with none of the family's code in the verdict."""

from unittest import mock

import pytest
import torch
from PIL import Image

from tests.families.kinds import FIRST_KINDS, spec_of
from tests.families.stock import Stock
from tests.harness import train

PROMPT, SIDE = "sks", 32


@torch.no_grad()
def distance(model, picture):
    """From what the pipeline decodes to the picture's latent. A random VAE's pixels would say little."""
    stock = Stock.load(model)
    stock.references = [Image.new("RGB", (SIDE, SIDE), "yellow") for _ in stock.references]
    vae, wanted = stock.pipeline.vae, stock.posterior(stock.pixels(picture)).mean
    unguided = stock.family.spec.guidance_arguments(1.0 if stock.family.spec.takes_guidance else 0.0)
    with mock.patch.object(vae, "decode", wraps=vae.decode) as decode:
        stock.run(prompt=PROMPT, height=SIDE, width=SIDE, num_inference_steps=4, **unguided)
    return (decode.call_args.args[0] - wanted).square().mean()


@pytest.mark.parametrize("kind", [kind for kind in FIRST_KINDS if spec_of(kind).objective == "flow"])
def test_the_stock_pipeline_draws_the_picture_that_was_trained_on(miniature, settings, tmp_path, kind):
    picture, other = (Image.new("RGB", (SIDE, SIDE), colour) for colour in ["yellow", "blue"])
    (tmp_path / "photo").mkdir()
    picture.save(tmp_path / "photo/picture.png")
    job = settings(
        kind,
        instance_data_dir=str(tmp_path / "photo"),
        instance_prompt=PROMPT,
        method="full",
        learning_rate=1e-2,
        lr_scheduler="linear",
        lr_warmup_steps=10,
        max_train_steps=150,
    )
    trained = train(**job)
    after = distance(trained, picture)
    assert after < 0.5 * distance(miniature(kind), picture)
    assert after < distance(trained, other)
