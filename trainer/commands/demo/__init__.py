"""`dreamfleet demo`: `train`, under ZeRO-3, on a model and photos that it makes itself."""

import io
import logging
import math
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ...base.errors import BadInput, Exit
from ...base.storage import local_copy, open_with_retries, work_folders
from ...base.storage.clashes import existing
from ...cluster.gpus import visible_gpus
from ...config import Parser, Settings
from ...data import Subject, gather_subjects
from ...families import demo_family
from ...parsing import parse
from ...plan import distilled
from ...state.record import Record, read_record
from ..train import launch
from .pictures import draw_subject

log = logging.getLogger(__name__)

SHEET = "contact-sheet.png"
MODEL = "demo-model-2"  # count up when its weights change: an earlier output needs its own base to export from
MADE_HERE = "(made by the demo)"
DEFAULTS = {
    "pretrained_model_name_or_path": MADE_HERE,
    "instance_data_dir": MADE_HERE,
    "instance_prompt": "sks",
    "output_dir": "demo-output",
    "zero_stage": 3,
    "resolution": 40,
    "max_sequence_length": 8,
    "max_train_steps": 1200,
    "global_batch_size": 6,
    "weighting_scheme": "logit_normal",
    "learning_rate": 3e-3,
    "adam_beta2": 0.95,
    "lr_scheduler": "linear",
    "lr_warmup_steps": 50,
    "num_inference_steps": 20,
    "validation_prompt": ["sks"],
    "validation_steps": 400,
    "checkpointing_steps": 400,
    "dino_model": "none",
    "clip_model": "none",
}


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="dreamfleet demo",
        description="Teach a miniature model a drawn robot, or the photos in --instance_data_dir. Needs no network.",
    )
    settings, _ = parse(argv, parser, defaults=DEFAULTS | {"nproc_per_node": 1 if visible_gpus() else 2})
    settings = settings.with_defaults(train_batch_size=_photos_per_pass(settings))
    work_dir, cache_dir = work_folders(settings.work_dir, settings.output_dir)
    if settings.instance_data_dir == MADE_HERE:
        settings = settings.replace(instance_data_dir=str(draw_subject(work_dir / "demo-photos")))
    _refuse_users_sheet(settings.output_dir)
    subject = _checked_subject(settings, cache_dir)
    record = read_record(open_with_retries(settings.output_dir))
    if settings.pretrained_model_name_or_path == MADE_HERE:
        _refuse_earlier_demo(record, settings.output_dir)
    # Squares need no crop, but a run that has begun with one is continued as it was.
    if not _is_all_square(subject, settings) or (record and record.settings.get("center_crop")):
        settings = settings.with_defaults(center_crop=True)

    log.info("Building an untrained miniature model")
    from .sheet import before_and_after  # only now: it imports torch, and a mistake should not wait for that

    if settings.pretrained_model_name_or_path == MADE_HERE:
        base = import_module(f"...families.{demo_family()}.demo", __package__).write_base(work_dir / MODEL)
        settings = settings.replace(pretrained_model_name_or_path=str(base))
        # It takes no guidance, and so passes for a distilled model.
        distilled.log.addFilter(lambda warning: str(base) not in (warning.args or ()))
    if code := launch(settings):
        return code

    sheet = io.BytesIO()
    export = local_copy(settings.output_dir, cache_dir, lambda key: not key.startswith("checkpoint-"))
    before_and_after(settings, subject, export).save(sheet, "PNG")
    open_with_retries(settings.output_dir).write(SHEET, sheet.getvalue())
    log.info("The photos, and the model's pictures before and after: %s/%s", settings.output_dir.rstrip("/"), SHEET)
    return Exit.FINISHED


def _photos_per_pass(settings: Settings) -> int:
    """Three, unless they do not divide a rank's share of the batch."""
    return math.gcd(3, (settings.global_batch_size or 1) // (settings.nproc_per_node or 1))


def _is_all_square(subject: Subject, settings: Settings) -> bool:
    shapes = [(photo.width, photo.height) for photo in (*subject.photos, *subject.class_photos)]
    return all(width == height for width, height in (*shapes, *settings.listed_buckets()))


def _refuse_users_sheet(output_dir: str) -> None:
    store = open_with_retries(output_dir)
    if existing(store, [SHEET]) and read_record(store) is None:
        raise BadInput(f"{store.url(SHEET)} is not the demo's, which would replace it. Choose another --output_dir.")


def _refuse_earlier_demo(record: Record | None, output_dir: str) -> None:
    base = Path(record.settings.get("pretrained_model_name_or_path", "")).name if record else ""
    if base.startswith("demo-model") and base != MODEL:
        raise BadInput(
            f"{output_dir} was made by another version of the demo, whose model this one cannot continue. "
            "Move it away, or choose another --output_dir."
        )


def _checked_subject(settings: Settings, cache_dir: Path) -> Subject:
    """In silence, since `train` describes the photos in a moment."""
    logging.disable(logging.WARNING)
    try:
        return gather_subjects(settings.replace(forget_photos=False), cache_dir)[0]
    finally:
        logging.disable(logging.NOTSET)
