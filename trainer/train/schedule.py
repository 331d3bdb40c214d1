"""The learning rate as a function of the step, so that it needs no state and ignores the number of ranks."""

import torch
from diffusers.optimization import get_scheduler

from ..job import Job


class Rates:
    def __init__(self, job: Job) -> None:
        settings = job.settings
        scale = job.global_batch_size if settings.scale_lr else 1
        text_rate = settings.learning_rate if settings.text_encoder_lr is None else settings.text_encoder_lr
        self._peaks = {job.model.denoiser: scale * settings.learning_rate}
        self._peaks |= dict.fromkeys(job.trained_text_encoders, scale * text_rate)
        # diffusers' schedules want an optimizer. The polynomial one reads its rate, and fails at or below 1e-7.
        stand_in = torch.optim.SGD([torch.zeros(())], lr=max(self._peaks[job.model.denoiser], 2e-7))
        (self._share_after,) = get_scheduler(
            settings.lr_scheduler,
            stand_in,
            num_warmup_steps=settings.lr_warmup_steps,
            num_training_steps=max(settings.max_train_steps, settings.lr_warmup_steps + 1),
            num_cycles=settings.lr_num_cycles,
            power=settings.lr_power,
        ).lr_lambdas

    def __call__(self, step: int) -> dict[str, float]:
        """Each component's rate for this step, counted from 1."""
        return {component: peak * self._share_after(step - 1) for component, peak in self._peaks.items()}
