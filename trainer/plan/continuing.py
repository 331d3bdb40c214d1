"""What a run that has begun decides for its next attempt."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import product
from pathlib import Path

from ..base.errors import BadInput, Failure
from ..base.storage import open_with_retries
from ..base.threads import in_background
from ..config import Settings
from ..job import Layout
from ..models.layout import INDEX
from ..state.catalog import complete_manifests, named_checkpoint
from ..state.manifest import Manifest
from ..state.record import read_record
from .choice import choose_layout
from .hardware import Hardware
from .layouts import first_that_fits, ranked
from .workload import Workload

log = logging.getLogger(__name__)

GLANCE_SECONDS = 5.0


def continuing(settings: Settings) -> tuple[Settings, Manifest | None]:
    """The checkpoint to resume, whose LoRA layers hold whatever today's default is."""
    store, name = open_with_retries(settings.output_dir, settings.upload_timeout), settings.resume_from_checkpoint
    resumed = next(complete_manifests(store), None)
    if name != "latest" and not (resumed and resumed.settings.get("resume_from_checkpoint") == name):
        with suppress(BadInput):  # the claim refuses it, unless the run is finished and has no need of it
            resumed = named_checkpoint(name, store, settings.upload_timeout).manifest()
    if resumed:
        stored = resumed.settings
        if stored.get("fp8_base") and "base_precision" not in stored:
            log.warning(
                "Step %d was reached on a base cast to fp8 with no scales. Further steps take a more exact base, so "
                "the loss may shift.",
                resumed.step,
            )
    else:  # people delete the checkpoints of a finished run
        record = read_record(store)
        stored = record.settings if record and record.state == "finished" else {}
    if stored and not Path(settings.pretrained_model_name_or_path, INDEX).exists():
        # The first release stored no such setting, and always fell back.
        settings = settings.with_defaults(fall_back_to_pipeline=stored.get("fall_back_to_pipeline", True))
    if settings.method == "lora" and stored.get("lora_layers"):
        settings = settings.with_defaults(lora_layers=stored["lora_layers"])
    return settings, resumed


def continuing_if_in_reach(settings: Settings) -> tuple[Settings, Manifest | None]:
    """The same, on a machine that may have no way to the output."""
    try:
        return in_background(lambda: continuing(settings)).result(GLANCE_SECONDS)
    except (Failure, FileNotFoundError, TimeoutError):
        named = "" if settings.resume_from_checkpoint == "latest" else f" or {settings.resume_from_checkpoint}"
        log.warning("%s%s cannot be read from here, so this plan is for a new run.", settings.output_dir, named)
        return settings, None


def continued_layout(
    resumed: Manifest | None, work: Workload, settings: Settings, hardware: Hardware
) -> tuple[Layout, Settings]:
    """With AdamW's moments in the form that they have, unless the job fits only with the other."""
    if resumed is None:
        return choose_layout(work, settings, hardware), settings
    same = settings.with_defaults(use_8bit_adam=resumed.settings.get("use_8bit_adam", False))
    as_installed = replace(hardware, host_memory=hardware.usable_memory)
    for machine, form in product((as_installed, hardware), (same, settings)):
        if first_that_fits(ranked(work, form, machine), work, form, machine):
            settings = form
            break
    return with_codec_of(resumed, choose_layout(work, settings, hardware), settings), settings


def with_codec_of(resumed: Manifest, layout: Layout, settings: Settings) -> Layout:
    """A run in fp8 stays so where the planner would take int8, which is as large. Any other change is announced."""
    if resumed.settings.get("fp8_base") and layout.frozen_codec and settings.base_precision == "auto":
        return layout.model_copy(update={"frozen_codec": "fp8"})
    now = layout.frozen_codec or "auto"
    if (was := resumed.settings.get("base_precision", now)) != now:
        names = ("exact" if codec == "auto" else f"in {codec}" for codec in (was, now))
        log.warning("Up to step %d the frozen base was %s. Any further steps take it %s.", resumed.step, *names)
    return layout


def last_step(epochs: int, epoch_length: int, batch: int, resumed: Manifest | None) -> int:
    """The step that ends so many epochs, of which those before `resumed` may have had another batch."""
    steps_each = math.ceil(epoch_length / batch)
    if resumed is None:
        return epochs * steps_each
    steps_each_before = math.ceil(epoch_length / resumed.global_batch_size)
    planned, end = resumed.settings.get("num_train_epochs"), resumed.settings["max_train_steps"]
    # The first release, which stored no `inputs`, kept the epochs even where --max_train_steps had set the end.
    if planned and (resumed.inputs or end == planned * steps_each_before):
        done = planned - Fraction(end - resumed.step, steps_each_before)  # which allows for earlier changes of batch
    else:
        done = Fraction(resumed.samples, steps_each_before * resumed.global_batch_size)
    return max(1, resumed.step + math.ceil((epochs - done) * steps_each))
