"""How long a job takes on H100s or H200s, part by part. The rates are fitted to benchmarks/results.json."""

import math

from ..data import count_views
from ..job import Job
from .memory import Footprint
from .previews import LEAST_HELD_OUT, PROBES, missing_class_images, preview_interval, preview_prompts
from .step_time import forward_seconds, probe_seconds, step_seconds
from .summary import STORING_RATE
from .workload import Workload

LAUNCH_SECONDS = 14.0
READING_RATE = 7e9
"""Bytes a second, from the page cache. Both depend on the host, and the fastest that we met halved the start."""
SECONDS_TO_BUILD_UNET_BLOCK = 0.03
"""A UNet's start goes on its many small layers, and not on their bytes."""
WARM_UP_SECONDS, RECORDING_SECONDS, COMPILING_SECONDS = 2.5, 0.45, 11.0
"""Once; and the other two for each shape."""
COMPILING_FP8_SECONDS, COMPILING_TO_DRAW_SECONDS = 17.5, 8.5
SECONDS_PER_FP8_WEIGHT = 4e-10
"""To scale and transpose it as it is loaded."""
ENCODING_SECONDS, DECODING_SECONDS = 0.052, 0.25
"""For a megapixel, with cutting the crop or writing the picture."""
OPENING_SECONDS = 0.025
"""For a photo, however many crops it has."""
LEAST_SAVING_SECONDS = 0.5


def predict(job: Job) -> dict[str, float] | None:
    """The seconds of a new run's parts, with no download and no network. None where the host's speed decides."""
    settings, layout, model, ranks = job.settings, job.layout, job.model, job.world_size
    if layout.zero_stage and (layout.offload_optimizer or layout.offload_parameters):
        return None
    work, megapixels, steps = Workload.of_job(job), settings.resolution**2 / 2**20, settings.max_train_steps
    is_guided = settings.validation_guidance_scale > 1 and not model.spec.takes_guidance

    def drawing(count: int) -> float:
        each = math.ceil(count / ranks)
        forward = forward_seconds(job, work, at_once=min(settings.sample_batch_size, max(each, 1)))
        return each * (settings.num_inference_steps * (1 + is_guided) * forward + DECODING_SECONDS * megapixels)

    previews = 0.0
    if (prompts := preview_prompts(job)) or settings.validation_data_dir:
        probes = (PROBES + LEAST_HELD_OUT * bool(settings.validation_data_dir)) * probe_seconds(job, work)
        rounds = 1 + math.ceil(steps / preview_interval(job))
        previews = rounds * (drawing(len(prompts) * settings.num_validation_images) + probes / ranks)
    shown = steps * job.global_batch_size * (1 + settings.with_prior_preservation)
    views = min(shown, count_views(job.subjects, settings, model.multiple))
    files = {photo.digest for subject in job.subjects for photo in (*subject.photos, *subject.class_photos)}
    opened = min(views, len(files) + sum(missing_class_images(job)))
    stored = sum(file.stat().st_size for name in model.spec.networks for file in model.weight_files(name))
    building = SECONDS_TO_BUILD_UNET_BLOCK * work.blocks * work.is_unet
    building += SECONDS_PER_FP8_WEIGHT * work.frozen * layout.fp8_matmul
    compiling = COMPILING_FP8_SECONDS if layout.fp8_matmul else COMPILING_SECONDS
    each_shape = RECORDING_SECONDS * layout.cuda_graph + compiling * layout.compile * work.prompt_lengths
    checkpoint = Footprint.of(work, settings, layout, ranks).checkpoint
    parts = {
        "start": LAUNCH_SECONDS + stored / READING_RATE + building,
        "class images": sum(map(drawing, missing_class_images(job))),
        "latents": (opened * OPENING_SECONDS + views * ENCODING_SECONDS * megapixels) / ranks,
        "steps": WARM_UP_SECONDS + each_shape * work.shapes + steps * step_seconds(job, work),
        "previews": previews,
        "saving": max(LEAST_SAVING_SECONDS, checkpoint / job.nodes / STORING_RATE),
        "pictures": drawing(len(settings.export_prompt) * settings.export_num_images),
    }
    if layout.compile and (
        first := next((part for part in ("class images", "previews", "pictures") if parts[part]), "")
    ):
        parts[first] += COMPILING_TO_DRAW_SECONDS
    return {part: round(seconds, 1) for part, seconds in parts.items() if seconds}
