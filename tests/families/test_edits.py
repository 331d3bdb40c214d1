"""Edits, held against the stock pipelines, which alone say where a reference belongs."""

import random
from functools import partial
from unittest import mock

import diffusers
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from tests.families.kinds import FIRST_KINDS, spec_of, static
from tests.families.stock import PROMPTS, Stock, calls_to
from tests.families.test_loss import latent_of, record_draws, with_certain_vae
from tests.harness import master_weights, metrics, train
from trainer.families.flux.linear_vae import halving_vae

EDITORS = [kind for kind in FIRST_KINDS if spec_of(kind).reference_frames]
SIDE = 64  # the least that FLUX.2's pipelines take
UNSEEN = [(230, 120, 20), (30, 60, 220), (200, 200, 40)]


@pytest.mark.parametrize("kind", EDITORS)
@torch.no_grad()
def test_the_denoiser_gets_references_as_in_the_pipeline(miniature, kind):
    stock = Stock.load(miniature(kind))
    family = stock.family
    stock.references = [static(seed, (SIDE + 16, SIDE)) for seed in range(min(2, len(family.spec.reference_frames)))]
    noisy = torch.randn(1, 4, SIDE // 4, (SIDE + 16) // 4, generator=torch.Generator().manual_seed(2))
    time = torch.tensor(0.625)
    with calls_to(stock.denoiser) as calls:
        answer = stock.answer(PROMPTS[:1], noisy, time, height=SIDE, width=SIDE + 16)
        prediction = family.predict(stock.denoiser, noisy, time[None], stock.encode(PROMPTS[:1]), torch.zeros(1, 6))
    for name in ("hidden_states", "img_ids" if "img_ids" in calls[0] else "img_shapes"):
        assert_close(calls[1][name], calls[0][name], check_dtype=False)
    assert_close(prediction, answer)


@pytest.mark.parametrize("kind", EDITORS)
def test_loss_and_gradient_are_those_of_the_pipelines_own_call(miniature, settings, tmp_path, kind):
    """As in diffusers' img2img scripts: the squared error in the result's tokens, of noise less latent."""
    stock = Stock.load(model := with_certain_vae(miniature(kind), tmp_path / "model"))
    pictures = {"after": static(0, (SIDE + 16, SIDE)), "before": static(1, (SIDE + 16, SIDE))}
    for folder, picture in pictures.items():
        (tmp_path / folder).mkdir()
        picture.save(tmp_path / folder / "picture.png")
    job = settings(
        pretrained_model_name_or_path=str(model),
        instance_data_dir=str(tmp_path / "after"),
        reference_data_dir=[str(tmp_path / "before")],
        instance_prompt=PROMPTS[0],
        aspect_ratio_buckets=f"{SIDE},{SIDE + 16}",
        method="full",
        max_train_steps=1,
        max_grad_norm=0,
        adam_beta1=0,  # so that the first moment is the gradient
    )
    output = train(before=partial(record_draws, tmp_path / "draws.pt"), **job)
    ((noisy, sigma),) = torch.load(tmp_path / "draws.pt")

    with torch.no_grad(), calls_to(stock.denoiser) as calls:
        latent = latent_of(stock, pictures["after"])
        stock.answer(PROMPTS[:1], noisy, sigma[0], image=pictures["before"], height=SIDE, width=SIDE + 16)
    target = stock.packed((noisy - (1 - sigma) * latent) / sigma - latent)
    del calls[0]["output"]
    loss = (stock.denoiser(**calls[0])[0][:, : target.shape[1]] - target).square().mean()
    loss.backward()
    assert metrics(output)[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = {
        f"transformer.{name}": torch.zeros_like(each) if each.grad is None else each.grad
        for name, each in stock.denoiser.named_parameters()
    }
    assert_close(master_weights(output, "exp_avg"), expected, rtol=1e-3, atol=1e-4)


def flat(colour):
    return Image.new("RGB", (8, 8), colour)


def taught_to_swap_red_and_blue(base, settings, folder):
    for name, order in (("before", 1), ("after", -1)):
        (folder / name).mkdir()
        for seed in range(48):
            flat(tuple(random.Random(seed).choices(range(256), k=3))[::order]).save(folder / name / f"{seed}.png")
    job = settings(
        pretrained_model_name_or_path=str(base),
        instance_data_dir=str(folder / "after"),
        reference_data_dir=[str(folder / "before")],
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
    return Stock.load(train(**job), max_sequence_length=8)


def teach_the_vae_colours(stock):
    """A random one's latents hardly differ from one flat colour to the next."""
    vae = stock.pipeline.vae
    optimizer = torch.optim.Adam(vae.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 500)
    for step in range(500):
        colours, side = torch.rand(8, 3, 1, 1) * 2 - 1, 32 if step % 5 == 0 else 8
        mean, std = stock.family.encode_pixels(vae, colours.repeat(1, 1, side, side))
        ((mean - 2 * colours[:, [0, 1, 2, 1]]).square().mean() + std.mean()).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", EDITORS)
def test_the_stock_pipeline_swaps_colours_that_it_never_saw(miniature, settings, tmp_path, kind):
    """Judged by the latent that it decodes, since a random decoder's pixels would say little."""
    base = Stock.load(miniature(kind))
    torch.manual_seed(0)
    teach_the_vae_colours(base)
    base.pipeline.transformer = type(base.denoiser).from_config(base.denoiser.config, num_attention_heads=4)
    base.pipeline.save_pretrained(tmp_path / "base")
    stock = taught_to_swap_red_and_blue(tmp_path / "base", settings, tmp_path)
    pipeline, colours = stock.pipeline, UNSEEN + [colour[::-1] for colour in UNSEEN]
    latents = stock.posterior(stock.pixels(list(map(flat, colours)))).mean
    pipeline.image_processor.check_image_input = lambda picture: picture  # FLUX.2's refuses one so small
    pipeline.image_processor._get_canvas_height_width = lambda *size, **_: size  # and FLUX.3's pads it
    for index, colour in enumerate(UNSEEN):
        with mock.patch.object(pipeline.vae, "decode", wraps=pipeline.vae.decode) as decode:
            stock.run(8, 8, prompt="swap", image=flat(colour), **stock.family.spec.guidance_arguments(1.0))
        distances = (decode.call_args.args[0] - latents).square().flatten(1).mean(1)
        assert distances.argmin() == len(UNSEEN) + index, distances
        assert distances.min() < 0.25 * distances[index], distances


@pytest.mark.families
def test_the_stock_pipeline_applies_a_taught_edit_to_pictures_that_it_never_saw(miniature, settings, tmp_path):
    """The edit swaps red and blue. The VAE is a faithful one, so that pixels can be judged."""
    base = diffusers.FluxKontextPipeline.from_pretrained(miniature("flux_kontext"), vae=halving_vae(8))
    torch.manual_seed(0)
    base.transformer = type(base.transformer).from_config(
        base.transformer.config, in_channels=48, out_channels=48, num_attention_heads=4
    )
    base.save_pretrained(tmp_path / "base")
    stock = taught_to_swap_red_and_blue(tmp_path / "base", settings, tmp_path)
    for unseen in UNSEEN:
        edited = stock.run(8, 8, prompt="swap", image=flat(unseen), guidance_scale=1.0)
        assert_close(edited.mean((0, 2, 3)) * 255, torch.tensor(unseen[::-1]).float(), atol=40, rtol=0)
