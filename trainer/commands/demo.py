"""`dreamfleet demo`: `train`, under ZeRO-3, on a model and photos that it makes itself."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path

from ..cluster.gpus import visible_gpus
from ..config import Parser, Settings, parse
from ..demo.pictures import draw_subject
from ..errors import Exit
from ..photos import Subject, gather_subjects
from ..storage import local_copy, open_store, work_folders
from .train import launch

log = logging.getLogger(__name__)

SHEET = "contact-sheet.png"
MADE_HERE = "(made by the demo)"
DEFAULTS = {
    "pretrained_model_name_or_path": MADE_HERE,
    "instance_data_dir": MADE_HERE,
    "instance_prompt": "sks",
    "output_dir": "demo-output",
    "zero_stage": 3,
    "resolution": 32,
    "center_crop": True,
    "max_sequence_length": 8,
    "max_train_steps": 2000,
    "learning_rate": 3e-3,
    "adam_beta2": 0.95,
    "lr_scheduler": "cosine",
    "lr_warmup_steps": 50,
    "num_inference_steps": 20,
    "validation_prompt": ["sks"],
    "validation_steps": 500,
    "dino_model": "none",
    "clip_model": "none",
}


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="dreamfleet demo",
        description="Teach a miniature Flux a drawn robot, or the photos in --instance_data_dir. Needs no network.",
    )
    ranks = {"nproc_per_node": 1 if visible_gpus() else 2, "global_batch_size": 2}
    settings, _ = parse(argv, parser, defaults=DEFAULTS | ranks)
    work_dir, cache_dir = work_folders(settings)
    if settings.instance_data_dir == MADE_HERE:
        settings = settings.replace(instance_data_dir=str(draw_subject(work_dir / "demo-photos")))
    subject = _checked_subject(settings, cache_dir)

    log.info("Building a miniature Flux with random weights")
    from ..demo.model import write_base  # only now: they import torch, and a mistake should not wait for that
    from ..demo.sheet import before_and_after

    if settings.pretrained_model_name_or_path == MADE_HERE:
        settings = settings.replace(pretrained_model_name_or_path=str(write_base(work_dir / "demo-model")))
    if code := launch(settings):
        return code

    sheet = io.BytesIO()
    export = local_copy(settings.output_dir, cache_dir, lambda key: not key.startswith("checkpoint-"))
    before_and_after(settings, subject, export).save(sheet, "PNG")
    open_store(settings.output_dir).write(SHEET, sheet.getvalue())
    log.info("The photos, and the model's pictures before and after: %s/%s", settings.output_dir.rstrip("/"), SHEET)
    return Exit.FINISHED


def _checked_subject(settings: Settings, cache_dir: Path) -> Subject:
    """In silence, since `train` describes the photos in a moment."""
    logging.disable(logging.WARNING)
    try:
        return gather_subjects(settings, cache_dir)[0]
    finally:
        logging.disable(logging.NOTSET)
