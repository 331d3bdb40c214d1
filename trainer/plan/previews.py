"""What a run draws and measures between its steps, and when."""

import math

from ..config import Settings
from ..data import epoch_length
from ..job import Job

PROBES = 16
"""The samples of the fixed-noise loss."""
LEAST_HELD_OUT = 32
"""The loss depends far more on the noise level than on the weights, so a few photos are each noised several times."""


def draws_between_steps(settings: Settings) -> bool:
    """Or after the last. Class images come before the first."""
    return bool(settings.validation_prompt or settings.export_prompt)


def preview_prompts(job: Job) -> list[str]:
    """The user's prompts, then the class prompts, which show whether the subject is taking over its class."""
    if not job.settings.validation_prompt:
        return []
    class_prompts = (subject.class_prompt for subject in job.subjects if subject.class_prompt)
    return list(dict.fromkeys([*job.settings.validation_prompt, *class_prompts]))


def missing_class_images(job: Job) -> list[int]:
    """In each folder that they are drawn into."""
    made = {subject.class_dir: len(subject.class_photos) for subject in job.subjects if subject.class_dir}
    return [max(0, job.settings.num_class_images - count) for count in made.values()]


def preview_interval(job: Job) -> int:
    if epochs := job.settings.validation_epochs:
        return epochs * math.ceil(epoch_length(job.subjects, job.settings) / job.global_batch_size)
    return job.settings.validation_steps
