"""Edits, held against the stock pipelines, which alone say where a reference belongs."""

import random

import diffusers
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from tests.families.kinds import FIRST_KINDS, spec_of
from tests.families.stock import PROMPTS, Stock, calls_to
from tests.harness import train
from trainer.families.flux.linear_vae import halving_vae

EDITORS = [kind for kind in FIRST_KINDS if spec_of(kind).reference_frames]
SIDE = 64  # the least that FLUX.2's pipelines take


def static(seed, size):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


@pytest.mark.parametrize("kind", EDITORS)
@torch.no_grad()
def test_the_denoiser_gets_references_as_in_the_pipeline(miniature, kind):
    stock = Stock.load(miniature(kind))
    family, pipeline = stock.family, stock.pipeline
    pictures = [static(seed, (SIDE + 16, SIDE)) for seed in range(min(2, len(family.spec.reference_frames)))]
    noisy = torch.randn(1, 4, SIDE // 4, (SIDE + 16) // 4, generator=torch.Generator().manual_seed(2))
    references = family.encode_pixels(pipeline.vae, pipeline.image_processor.preprocess(pictures))[0]
    time = torch.tensor(0.625)
    with calls_to(stock.denoiser) as calls:
        answer = stock.answer(PROMPTS[:1], noisy, time, image=pictures, height=SIDE, width=SIDE + 16)
        text = stock.encode(PROMPTS[:1]) | {"references": references[None]}
        prediction = family.predict(stock.denoiser, noisy, time[None], text, torch.zeros(1, 6))
    for name in ("hidden_states", "img_ids"):
        assert_close(calls[1][name], calls[0][name], check_dtype=False)
    assert_close(prediction, answer)


@pytest.mark.families
def test_the_stock_pipeline_applies_a_taught_edit_to_pictures_that_it_never_saw(miniature, settings, tmp_path):
    """The edit swaps red and blue. The VAE is a faithful one, so that pixels can be judged."""
    base = diffusers.FluxKontextPipeline.from_pretrained(miniature("flux_kontext"), vae=halving_vae(8))
    torch.manual_seed(0)
    base.transformer = type(base.transformer).from_config(
        base.transformer.config, in_channels=48, out_channels=48, num_attention_heads=4
    )
    base.save_pretrained(tmp_path / "base")
    for folder, order in (("before", 1), ("after", -1)):
        (tmp_path / folder).mkdir()
        for seed in range(48):
            colour = tuple(random.Random(seed).choices(range(256), k=3))
            Image.new("RGB", (8, 8), colour[::order]).save(tmp_path / folder / f"{seed}.png")
    job = settings(
        pretrained_model_name_or_path=str(tmp_path / "base"),
        instance_data_dir=str(tmp_path / "after"),
        reference_data_dir=[str(tmp_path / "before")],
        instance_prompt="swap",
        resolution=8,
        max_sequence_length=8,
        method="full",
        learning_rate=3e-3,
        lr_scheduler="linear",
        lr_warmup_steps=10,
        train_batch_size=8,
        max_train_steps=300,
        timestep_shift=3,  # only under much noise does a flat colour need its reference
    )
    stock = Stock.load(train(**job), max_sequence_length=8)
    for unseen in [(230, 120, 20), (30, 60, 220), (200, 200, 40)]:
        edited = stock.run(8, 8, prompt="swap", image=Image.new("RGB", (8, 8), unseen), guidance_scale=1.0)
        assert_close(edited.mean((0, 2, 3)) * 255, torch.tensor(unseen[::-1]).float(), atol=40, rtol=0)
