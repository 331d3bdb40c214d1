"""The photos beside what stock diffusers draws before and after training."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from PIL import ImageOps
from PIL.Image import Image

from ...config import Settings
from ...data import Subject, open_photo
from ...report.sheet import contact_sheet

COLUMNS = 5


def before_and_after(settings: Settings, subject: Subject, export: Path) -> Image:
    diffusers.utils.logging.disable_progress_bar()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(settings.pretrained_model_name_or_path)
    before = _draw(pipeline, settings, subject.prompt)
    if settings.method == "lora":
        pipeline.load_lora_weights(export)
    else:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(export)
    photos = [ImageOps.fit(open_photo(photo.path), before[0].size) for photo in subject.photos[:COLUMNS]]
    return contact_sheet({"Photos": photos, "Before": before, "After": _draw(pipeline, settings, subject.prompt)})


def _draw(pipeline: Any, settings: Settings, prompt: str) -> list[Image]:
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        prompt,
        height=settings.resolution,
        width=settings.resolution,
        num_images_per_prompt=COLUMNS,
        num_inference_steps=settings.num_inference_steps,
        max_sequence_length=settings.max_sequence_length,
        generator=torch.Generator().manual_seed(settings.seed),
    ).images
