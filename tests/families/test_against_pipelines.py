"""Training must speak to each model as its stock pipeline does: a model learns one photo even when it does not."""

import copy
import json
import shutil
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests.families.kinds import KINDS
from tests.families.stock import HEIGHT, PROMPTS, WIDTH, Stock, calls_to
from trainer.families.objectives import Flow

GEOMETRY = torch.tensor([[300, 400, 5, 7, HEIGHT, WIDTH]] * len(PROMPTS))


@pytest.fixture(scope="module", params=KINDS)
def stock(request, miniature):
    return Stock.load(miniature(request.param))


@pytest.fixture
def pixels():
    return torch.rand(2, 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(1)) * 2 - 1


def without_padding(call):
    """Krea 2's pipeline pads in the middle of a prompt. That it makes no difference, the call's output shows."""
    if (mask := call.get("encoder_attention_mask")) is None:
        return call
    (kept,), ids = mask.bool(), call["position_ids"]
    return call | {
        "encoder_hidden_states": call["encoder_hidden_states"][:, kept],
        "encoder_attention_mask": None,
        "position_ids": torch.cat([ids[: len(kept)][kept], ids[len(kept) :]]),
    }


@torch.no_grad()
def assert_same_call(stock):
    """Each prompt as the pipeline runs it alone. Nor may its neighbour in a batch change the answer."""
    family, scale = stock.family, stock.family.model.vae_scale
    sizes = {"original_size": (300, 400), "crops_coords_top_left": (5, 7)} if family.model.family == "sdxl" else {}
    noisy = torch.randn(len(PROMPTS), 4, HEIGHT // scale, WIDTH // scale, generator=torch.Generator().manual_seed(2))
    time = torch.full([len(PROMPTS)], 0.625 if isinstance(family.objective, Flow) else 625.0)
    answers = []
    for prompt, latent in zip(PROMPTS, noisy.split(1), strict=True):
        with calls_to(stock.denoiser) as calls:
            answers.append(stock.answer([prompt], latent, time[0], **sizes))
            family.predict(stock.denoiser, latent, time[:1], stock.encode([prompt]), GEOMETRY[:1])
        theirs, ours = map(without_padding, calls)

        assert ours.keys() == theirs.keys()
        for name, expected in theirs.items():
            if ours[name] is None:
                assert expected is None or expected == {}, name
            else:
                expected = expected.expand(1) if name == "timestep" else expected
                assert_close(ours[name], expected, check_dtype=False, msg=lambda said, name=name: f"{name}: {said}")
    assert_close(family.predict(prepared(stock), noisy, time, stock.encode(PROMPTS), GEOMETRY), torch.cat(answers))


def prepared(stock):
    """A copy of the denoiser, as training has it."""
    stock.family.prepare(denoiser := copy.deepcopy(stock.denoiser))
    return denoiser


def test_the_denoiser_gets_the_same_inputs_as_in_the_pipeline(stock):
    assert_same_call(stock)


def test_flux_is_given_the_chosen_guidance_and_number_of_tokens(miniature):
    assert_same_call(Stock.load(miniature("flux"), guidance_scale=3.5, max_sequence_length=20))


def test_latents_are_normalised_as_the_pipeline_undoes_it(stock, pixels):
    vae = stock.pipeline.vae
    with torch.no_grad():
        mean, std = stock.family.encode_pixels(vae, pixels)
        posterior = stock.posterior(pixels)

    def decoded(latent):
        arriving = mock.patch.object(stock.pipeline.scheduler, "step", return_value=(stock.packed(latent),))
        with mock.patch.object(vae, "decode", wraps=vae.decode) as decode, arriving:
            stock.run(prompt=PROMPTS[0], num_inference_steps=1)
        return decode.call_args.args[0]

    spread = 0 if hasattr(vae, "bn") else 2 * posterior.std  # FLUX.2's pipelines take the mode
    assert_close(torch.cat(list(map(decoded, (mean + 2 * std).split(1)))), posterior.mean + spread)


def test_cached_embeddings_make_the_picture_that_the_prompt_makes(stock):
    guided = stock.family.spec.guidance_arguments(4.0)
    expected = stock.run(prompt=PROMPTS[0], **guided)
    arguments = stock.family.pipeline_arguments(stock.encode(PROMPTS[:1]), stock.encode([""]), guidance=4.0)
    assert_close(stock.without_text_encoders().run(**arguments), expected, atol=1e-4, rtol=0)
    assert (stock.run(prompt="a cat", **guided) - expected).abs().max() > 1e-3


def test_predict_never_reads_a_value_on_the_host(stock):
    """On the meta device there are no values to read, and a host tensor does not mix with the others."""
    denoiser = prepared(stock).to("meta")
    text = {name: tensor.to("meta") for name, tensor in stock.encode(PROMPTS).items()}
    noisy, time = torch.empty(2, 4, 8, 12, device="meta"), torch.empty(2, device="meta")
    with calls_to(denoiser) as calls:
        assert stock.family.predict(denoiser, noisy, time, text, GEOMETRY.to("meta")).shape == noisy.shape
    assert all(value.is_meta for value in calls[0].values() if isinstance(value, torch.Tensor))


def edited(source, folder, file, **values):
    shutil.copytree(source, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | values))
    return folder


def test_sd_masks_the_padding_when_its_text_encoder_asks_for_it(miniature, tmp_path):
    folder = edited(miniature("sd"), tmp_path / "sd", "text_encoder/config.json", use_attention_mask=True)
    assert_same_call(Stock.load(folder))


def test_sdxl_can_guide_away_from_the_empty_prompt_instead_of_zeros(miniature, tmp_path):
    folder = edited(miniature("sdxl"), tmp_path / "sdxl", "model_index.json", force_zeros_for_empty_prompt=False)
    test_cached_embeddings_make_the_picture_that_the_prompt_makes(Stock.load(folder))


@torch.no_grad()
def test_sdxl_latents_are_finite_in_an_fp16_run(miniature, pixels):
    stock = Stock.load(miniature("sdxl"), mixed_precision="fp16")
    family, vae = stock.family, stock.pipeline.vae
    assert not family.encode_pixels(vae, pixels)[0].isfinite().all(), "the miniature should overflow, as SDXL's does"
    assert all(part.isfinite().all() for part in family.encode_pixels(vae.to(family.vae_dtype), pixels))


def test_a_vae_that_is_safe_in_fp16_stays_in_it(miniature, tmp_path):
    folder = edited(miniature("sd"), tmp_path / "sd", "vae/config.json", force_upcast=False)
    assert Stock.load(folder, mixed_precision="fp16").family.vae_dtype == torch.float16
