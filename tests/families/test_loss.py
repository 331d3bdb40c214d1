"""The loss that a real run reports, against the published formula worked out with the stock pipeline alone."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_loss_weighting_for_sd3, compute_snr
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.families.kinds import KINDS
from tests.families.stock import HEIGHT, WIDTH, Stock
from tests.harness import metrics, train

MARGIN = 8  # cropped from each side of the pictures
PROMPTS = {"instance": "a photo of sks dog", "class": "a dog"}


def record_draws(file):
    """In the worker. The noise is all that the oracle takes from the run, and it takes it from the denoiser's input."""
    from trainer.train.model import TrainingModel

    losses, draws = TrainingModel.losses, []

    def recording(networks, batch):
        if torch.is_grad_enabled():  # a step, and not the check of the last weights
            draws.append((batch["noisy"], batch["time"]))
            torch.save(draws, file)
        return losses(networks, batch)

    TrainingModel.losses = recording


def with_certain_vae(source, folder):
    """A copy of the model in which a picture has just one latent."""
    shutil.copytree(source, folder)
    (file,) = (folder / "vae").glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["quant_conv.bias"].chunk(2)[1].fill_(-100)
    save_file(tensors, file)
    return folder


def draw_picture(folder, seed):
    folder.mkdir()
    pixels = np.random.default_rng(seed).integers(256, size=(HEIGHT, WIDTH + 2 * MARGIN, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / "picture.png")
    return Image.fromarray(pixels[:, MARGIN:-MARGIN])


def latent_of(stock, picture):
    pipeline, config = stock.pipeline, stock.pipeline.vae.config
    pixels = stock.pixels(picture)
    if hasattr(pipeline.vae, "bn"):
        return pipeline._unpatchify_latents(pipeline._encode_vae_image(pixels, generator=None))
    mean = stock.posterior(pixels).mean
    if "latents_std" in config and config.latents_std:
        channels = zip(mean[0, :, 0], config.latents_mean, config.latents_std, strict=True)
        return torch.stack([(channel - centre) / spread for channel, centre, spread in channels])[None]
    return (mean - (config.shift_factor or 0)) * config.scaling_factor


def answer_to(stock, prompt, noisy, timestep):
    """Let the pipeline call its denoiser, and swap in only the latent and the time."""
    sizes = {}
    if stock.family.model.family == "sdxl":
        sizes = {"original_size": (HEIGHT, WIDTH + 2 * MARGIN), "crops_coords_top_left": (0, MARGIN)}
    return stock.answer([prompt], noisy, timestep[0], **sizes)


def min_snr_loss(stock, prompt, latent, noisy, time):
    process, timestep = DDPMScheduler.from_config(stock.pipeline.scheduler.config), time.long()
    zero, one = torch.zeros_like(latent), torch.ones_like(latent)
    noise = (noisy - process.add_noise(latent, zero, timestep)) / process.add_noise(zero, one, timestep)
    snr, answer = compute_snr(process, timestep), answer_to(stock, prompt, noisy, timestep)
    if process.config.prediction_type == "v_prediction":
        return snr.clamp(max=0.5) / (snr + 1) * (answer - process.get_velocity(latent, noise, timestep)).square().mean()
    return snr.clamp(max=0.5) / snr * (answer - noise).square().mean()


def flow_loss(stock, prompt, latent, noisy, sigma):
    if stock.family.model.family == "sd3":  # by default its loss is on the denoised picture
        error = noisy - sigma * answer_to(stock, prompt, noisy, sigma) - latent
    else:
        noise = (noisy - (1 - sigma) * latent) / sigma
        error = answer_to(stock, prompt, noisy, sigma) - (noise - latent)
    return compute_loss_weighting_for_sd3("cosmap", sigma) * error.square().mean()


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_reported_loss_is_the_formula(miniature, settings, tmp_path, kind, method):
    model = with_certain_vae(miniature(kind), tmp_path / "model")
    stock = Stock.load(model)
    is_unet = stock.family.model.denoiser == "unet"
    pictures = {role: draw_picture(tmp_path / role, seed) for seed, role in enumerate(PROMPTS)}
    prior = {"with_prior_preservation": True, "class_data_dir": str(tmp_path / "class"), "num_class_images": 1}
    prior |= {"class_prompt": PROMPTS["class"], "prior_loss_weight": 0.3}
    if stock.references:  # an edit has no class images
        stock.references, prior = [pictures["instance"]], {}
    latents = {role: latent_of(stock, pictures[role]) for role in (PROMPTS if prior else ["instance"])}
    job = settings(
        kind,
        pretrained_model_name_or_path=str(model),
        method=method,
        train_text_encoder=method == "full" and bool(stock.family.model.trainable_text_encoders),  # else it is cached
        learning_rate=0,  # so that every step is taken with the weights that the oracle has
        max_train_steps=2,
        instance_data_dir=str(tmp_path / "instance"),
        instance_prompt=PROMPTS["instance"],
        **prior,
        aspect_ratio_buckets=f"{HEIGHT},{WIDTH}",
        center_crop=True,
        **{"snr_gamma": 0.5} if is_unet else {"weighting_scheme": "cosmap"},
    )
    rows = metrics(train(before=partial(record_draws, tmp_path / "draws.pt"), **job))

    formula = min_snr_loss if is_unet else flow_loss
    assert len(rows) == 2
    for row, (noisy, time) in zip(rows, torch.load(tmp_path / "draws.pt"), strict=True):
        losses = {
            f"{role}_loss": formula(stock, PROMPTS[role], latent, noisy[[half]], time[[half]]).item()
            for half, (role, latent) in enumerate(latents.items())
        }
        instance, of_class = losses["instance_loss"], losses.get("class_loss", 0)
        reported = (row.get("instance_loss", row["loss"]), row.get("prior_loss", 0), row["loss"])
        assert reported == pytest.approx((instance, of_class, instance + 0.3 * of_class), rel=1e-4)
