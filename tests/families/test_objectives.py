"""Noise, targets, densities and weights, against diffusers' schedulers and training functions."""

import math

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from diffusers.training_utils import (
    compute_density_for_timestep_sampling,
    compute_loss_weighting_for_sd3,
    compute_snr,
)
from torch.testing import assert_close

from tests.families.kinds import KINDS
from tests.families.stock import PROMPTS, Stock, calls_to, family_of
from trainer.base.errors import BadInput
from trainer.families.objectives import Diffusion
from trainer.plan.checks import check_objective

LATENT = torch.randn(4, 8, 12, generator=torch.Generator().manual_seed(0))


def draws(objective, count, latent=LATENT):
    generator = torch.Generator().manual_seed(1)
    drawn = [objective.draw(latent, generator) for _ in range(count)]
    return {name: torch.stack([one[name] for one in drawn]) for name in drawn[0]}


@pytest.mark.parametrize("kind", KINDS)
def test_given_the_target_a_stock_sampler_steps_to_the_picture(miniature, kind):
    family = family_of(miniature(kind))
    drawn = draws(family.objective, 10)
    for noisy, target, time in zip(drawn["noisy"], drawn["target"], drawn["time"], strict=True):
        if isinstance(family.objective, Diffusion):
            sampler = DDIMScheduler.from_config(family.model.config("scheduler"), clip_sample=False)
            sampler.set_timesteps(10)
            picture = sampler.step(target, int(time), noisy).pred_original_sample
        else:
            sampler = FlowMatchEulerDiscreteScheduler()
            sampler.set_timesteps(sigmas=[float(time)])
            picture = sampler.step(target, sampler.timesteps[0], noisy).prev_sample
        assert_close(picture, LATENT, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["sd", "flux"])
def test_a_draw_depends_on_its_generator_alone(miniature, kind):
    objective = family_of(miniature(kind), noise_offset=0.1).objective
    before = torch.get_rng_state()
    assert_close(draws(objective, 3), draws(objective, 3), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["sd", "flux"])
@pytest.mark.parametrize(("chosen", "offset"), [({}, 0), ({"offset_noise": True}, 0.1), ({"noise_offset": 0.3}, 0.3)])
def test_noise_is_standard_with_an_offset_for_each_channel(miniature, kind, chosen, offset):
    noise = draws(family_of(miniature(kind), **chosen).objective, 4, torch.zeros(128, 32, 32))["target"]
    assert noise.std(dim=(2, 3)).mean() == pytest.approx(1, abs=0.01)
    assert noise.mean(dim=(2, 3)).std(dim=1).mean() == pytest.approx(math.hypot(offset, 1 / 32), rel=0.1)


def test_diffusion_draws_every_timestep_alike_and_weights_them_alike(miniature):
    family = family_of(miniature("sd"))
    objective = Diffusion(family.settings, family.model.config("scheduler") | {"num_train_timesteps": 5})
    drawn = draws(objective, 1000)
    assert drawn["time"].long().bincount().tolist() == pytest.approx([200] * 5, abs=40)
    assert (drawn["weight"] == 1).all()


@pytest.mark.parametrize("kind", ["sd", "sd2-v", "sdxl"])
def test_min_snr_weights(miniature, kind):
    drawn = draws(family_of(miniature(kind), snr_gamma=5).objective, 100)
    snr = compute_snr(DDPMScheduler.from_pretrained(miniature(kind), subfolder="scheduler"), drawn["time"].long())
    assert snr.min() < 5 < snr.max()
    assert_close(drawn["weight"], snr.clamp(max=5) / (snr + 1 if kind == "sd2-v" else snr))


@pytest.mark.parametrize("kind", ["sd", "sd2-v"])
def test_min_snr_is_finite_where_no_signal_is_left(miniature, kind):
    family = family_of(miniature(kind), snr_gamma=5)
    schedule = family.model.config("scheduler") | {"num_train_timesteps": 3, "rescale_betas_zero_snr": True}
    objective = Diffusion(family.settings, schedule)
    drawn = draws(objective, 20)
    assert objective.signal_power[int(drawn["time"].max())] == 0
    assert drawn["weight"].isfinite().all()


@pytest.mark.parametrize("scheme", ["none", "logit_normal", "mode", "sigma_sqrt", "cosmap"])
@pytest.mark.parametrize("precondition", [False, True])
def test_flow_levels_and_weights_are_those_of_the_scripts(miniature, scheme, precondition):
    shape = {"logit_mean": 0.7, "logit_std": 1.3, "mode_scale": 0.8}
    family = family_of(miniature("sd3"), weighting_scheme=scheme, precondition_outputs=precondition, **shape)
    table = FlowMatchEulerDiscreteScheduler.from_pretrained(miniature("sd3"), subfolder="scheduler").sigmas
    for seed in range(50):
        drawn = family.objective.draw(LATENT, torch.Generator().manual_seed(seed))
        u = compute_density_for_timestep_sampling(scheme, 1, **shape, generator=torch.Generator().manual_seed(seed))
        sigma, entry = drawn["time"], int(u * 1000)
        # The scripts round to the table's entries, and we do not.
        assert table[min(entry + 1, 999)] - 1e-6 <= sigma <= table[entry] + 1e-6

        velocity = LATENT.flip(0)  # any answer
        error = drawn["noisy"] - sigma * velocity - LATENT if precondition else velocity - drawn["target"]
        expected = compute_loss_weighting_for_sd3(scheme, sigma) * error.square().mean()
        assert_close(drawn["weight"] * (velocity - drawn["target"]).square().mean(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("kind", "size", "chosen", "shift"),
    [
        ("flux", (1024, 1024), {}, 3.16),
        ("flux", (512, 768), {}, math.exp(calculate_shift(32 * 48))),
        ("flux", (1024, 1024), {"timestep_shift": 2.0}, 2.0),
        ("flux-schnell", (1024, 1024), {}, 1.0),
        ("sd3", (512, 512), {}, 3.0),
        ("flux2", (768, 1024), {}, math.exp(compute_empirical_mu(48 * 64, num_steps=200))),
    ],
)
def test_the_noise_level_itself_is_shifted(miniature, kind, size, chosen, shift):
    latent = torch.zeros(1, size[0] // 8, size[1] // 8)
    plain = draws(family_of(miniature(kind), timestep_shift=1).objective, 5, latent)["time"]
    drawn = draws(family_of(miniature(kind), **chosen).objective, 5, latent)
    mixed_in = drawn["noisy"].flatten(1).norm(dim=1) / drawn["target"].flatten(1).norm(dim=1)
    assert_close(mixed_in, shift * plain / (1 + (shift - 1) * plain), rtol=1e-3, atol=0)
    assert_close(drawn["time"], mixed_in)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["flux", "flux2", "sd3"])
@torch.no_grad()
def test_in_low_precision_the_noise_mixed_in_is_what_the_model_reads(miniature, kind, precision):
    stock = Stock.load(miniature(kind), mixed_precision=precision)
    drawn = draws(stock.family.objective, 4, torch.zeros(4, 2, 2))
    (embedding,) = (module for name, module in stock.denoiser.named_modules() if name.endswith(".time_proj"))
    with calls_to(embedding) as calls:
        noisy = drawn["noisy"].to(stock.family.dtype)
        stock.family.predict(stock.denoiser, noisy, drawn["time"], stock.encode(PROMPTS[:1] * 4), torch.zeros(4, 6))
    mixed_in = (drawn["noisy"] / drawn["target"])[:, 0, 0, 0]
    assert_close(calls[0]["timesteps"].float(), 1000 * mixed_in)


def test_flux_trains_at_guidance_1_and_previews_at_3_5(miniature):
    settings = family_of(miniature("flux")).settings
    assert (settings.guidance_scale, settings.validation_guidance_scale) == (1.0, 3.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_setting_of_the_other_objective_is_refused(miniature, kind):
    family = family_of(miniature(kind))
    own, other = {"snr_gamma": 5}, {"weighting_scheme": "mode"}
    if not isinstance(family.objective, Diffusion):
        own, other = other, own
    check_objective(family.settings.replace(**own), family.model.family)
    with pytest.raises(BadInput, match=f"--{next(iter(other))} applies to .* --{next(iter(own))}"):
        check_objective(family.settings.replace(**other), family.model.family)


@pytest.mark.parametrize(
    ("kind", "chosen", "advice"),
    [
        ("flux", {"logit_mean": 1}, "--weighting_scheme logit_normal"),
        ("sd3", {"mode_scale": 1}, "--weighting_scheme mode"),
        ("sd", {"guidance_scale": 7}, "--validation_guidance_scale"),
        ("sd3", {"logit_mean": 1}, None),  # logit_normal is its default
        ("flux", {"guidance_scale": 3.5}, None),
    ],
)
def test_a_setting_without_effect_is_pointed_out(miniature, caplog, kind, chosen, advice):
    family = family_of(miniature(kind), **chosen)
    caplog.clear()
    check_objective(family.settings, family.model.family)
    assert advice in caplog.text if advice else not caplog.text
