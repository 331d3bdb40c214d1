"""What a batch's worker may carry from one run to the next, beyond the frozen base."""

from ..config.groups.cluster import ClusterSettings
from ..config.groups.data import DataSettings
from ..config.groups.output import OutputSettings
from ..config.groups.reporting import ReportingSettings
from ..data import Dataset
from ..job import Job
from ..state.identity import OF_SPEED
from .memory import GIB, Footprint, decoding_bytes
from .previews import draws_between_steps, missing_class_images
from .workload import Workload

SCHEDULE = ("learning_rate", "text_encoder_lr", "lr_scheduler", "lr_warmup_steps", "lr_num_cycles", "lr_power")
OUTSIDE_THE_ENGINE = {
    *(
        name
        for group in (ClusterSettings, DataSettings, OutputSettings, ReportingSettings)
        for name in group.model_fields
    ),
    *("seed", "max_train_steps", "num_train_epochs", *OF_SPEED, *SCHEDULE),
} - {"with_prior_preservation"}
USABLE = 0.9
"""Of the GPU's memory. The rest is for encoding photos and prompts while the graphs hold on to theirs."""


def engine_recipe(job: Job) -> object:
    """All that an engine and its graphs are built for. A run with one shape has planned no room to record a second."""
    if job.settings.assistant_lora_name_or_path:
        return object()  # equal to no other: the file may have changed
    sizes = Dataset(job.subjects, job.settings, job.model.multiple).sizes
    return job.model, job.layout, job.settings.model_dump(exclude=OUTSIDE_THE_ENGINE), len(sizes) > 1 or sizes


def has_room_to_keep(job: Job, gpu_bytes: float) -> bool:
    """Whether the text encoders and the VAE fit beside a whole step."""
    work, settings = Workload.of_job(job), job.settings
    encoders = sum(info.numel for name in job.model.text_encoders for info in job.model.tensors(name).values())
    needed = Footprint.of(work, settings, job.layout, job.world_size).gpu + (encoders + work.vae) * work.bytes_per_value
    if job.layout.cuda_graph and any(missing_class_images(job)) and not draws_between_steps(settings):
        needed += decoding_bytes(work, settings, job.layout)  # a kept graph is there before they are drawn
    return needed <= USABLE * min(gpu_bytes, (settings.gpu_memory or float("inf")) * GIB)
