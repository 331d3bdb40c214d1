"""The two ways of noising a picture: denoising diffusion (SD, SDXL) and rectified flow (Flux, SD3)."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from ..config import Settings

Tensors = dict[str, Tensor]

LEAST_NOISE = 1e-3  # the last entry of the flow schedulers' table; it also bounds the weight of sigma_sqrt


class Objective(Protocol):
    """How pictures are noised, and what the denoiser should answer. Tensors are fp32."""

    def draw(self, latent: Tensor, generator: torch.Generator) -> Tensors:
        """Noise one latent (C, H, W) on the CPU.

        Returns `noisy`, `target`, the scalar `time` in the unit that `Family.predict` takes, and the scalar `weight`
        of this sample's mean squared error.
        """


class Diffusion:
    """Predict the noise, or the velocity, at one of the scheduler's timesteps. `time` is its index."""

    def __init__(self, settings: Settings, scheduler: dict[str, Any]) -> None:
        self.settings = settings
        # Whichever sampler a model ships with, its config describes the forward process that it was trained on.
        process = DDPMScheduler.from_config(scheduler)
        self.signal_power: Tensor = process.alphas_cumprod
        self.predicts_velocity = process.config.prediction_type == "v_prediction"

    def draw(self, latent: Tensor, generator: torch.Generator) -> Tensors:
        timestep = torch.randint(len(self.signal_power), (), generator=generator)
        noise = _draw_noise(latent, self.settings, generator)
        power = self.signal_power[timestep]
        alpha, sigma = power.sqrt(), (1 - power).sqrt()
        return {
            "noisy": alpha * latent + sigma * noise,
            "target": alpha * noise - sigma * latent if self.predicts_velocity else noise,
            "time": timestep.float(),
            "weight": self._weight(snr=power / (1 - power)),
        }

    def _weight(self, snr: Tensor) -> Tensor:
        """Min-SNR (Hang et al., 2023), in a form that stays finite on schedules that end at zero SNR."""
        gamma = self.settings.snr_gamma
        if gamma is None:
            return torch.ones(())
        return snr.clamp(max=gamma) / (snr + 1) if self.predicts_velocity else (gamma / snr).clamp(max=1)


class Flow:
    """Predict the velocity along the straight line from a picture to noise. `time` is the noise level, in (0, 1].

    `shift` gives the model's own shift for a latent's height and width. `time_dtype` is the precision in which the
    denoiser multiplies the noise level by `time_scale`.
    """

    def __init__(
        self,
        settings: Settings,
        shift: Callable[[int, int], float],
        time_dtype: torch.dtype = torch.float32,
        time_scale: int = 1000,
    ) -> None:
        self.settings = settings
        self.shift = shift
        self.time_dtype = time_dtype
        self.time_scale = time_scale

    def draw(self, latent: Tensor, generator: torch.Generator) -> Tensors:
        level = (1 - self._draw_progress(generator)).clamp(min=LEAST_NOISE)
        shift = self.settings.timestep_shift or self.shift(*latent.shape[-2:])
        time = (shift * level / (1 + (shift - 1) * level)).to(self.time_dtype)
        # In bf16 the denoiser reads a timestep that is up to 4 in 1000 off. Mix in the noise that it will be told of.
        sigma = (time * self.time_scale).float() / self.time_scale
        noise = _draw_noise(latent, self.settings, generator)
        return {
            "noisy": (1 - sigma) * latent + sigma * noise,
            "target": noise - latent,
            "time": time.float(),
            "weight": self._weight(sigma),
        }

    def _draw_progress(self, generator: torch.Generator) -> Tensor:
        """From 0 (noise) to 1 (picture), as diffusers' scripts count. Section 3.1 of Esser et al., 2024."""
        settings = self.settings
        if settings.weighting_scheme == "logit_normal":
            return torch.sigmoid(settings.logit_mean + settings.logit_std * torch.randn((), generator=generator))
        u = torch.rand((), generator=generator)
        if settings.weighting_scheme == "mode":
            return 1 - u - settings.mode_scale * (torch.cos(math.pi * u / 2) ** 2 - 1 + u)
        return u

    def _weight(self, sigma: Tensor) -> Tensor:
        # The error in the denoised picture is sigma times the error in the velocity.
        weight = sigma**2 if self.settings.precondition_outputs else torch.ones(())
        if self.settings.weighting_scheme == "sigma_sqrt":
            return weight / sigma**2
        if self.settings.weighting_scheme == "cosmap":
            return weight * 2 / (math.pi * (sigma**2 + (1 - sigma) ** 2))
        return weight


def scheduler_shift(scheduler: dict[str, Any], tokens: int) -> float:
    """The shift with which a flow scheduler of this config samples a picture of so many tokens."""
    if not scheduler.get("use_dynamic_shifting"):
        return scheduler.get("shift", 1.0)
    few, many = scheduler.get("base_image_seq_len", 256), scheduler.get("max_image_seq_len", 4096)
    low, high = scheduler.get("base_shift", 0.5), scheduler.get("max_shift", 1.15)
    mu = low + (high - low) * (tokens - few) / (many - few)
    return mu if scheduler.get("time_shift_type") == "linear" else math.exp(mu)


def _draw_noise(latent: Tensor, settings: Settings, generator: torch.Generator) -> Tensor:
    noise = torch.randn(latent.shape, generator=generator)
    if offset := settings.noise_offset or (0.1 if settings.offset_noise else 0.0):
        noise += offset * torch.randn(len(latent), 1, 1, generator=generator)
    return noise
