"""What a run that has begun decides for its next attempt."""

import logging
from contextlib import suppress

from ..base.errors import BadInput, Failure
from ..base.storage import open_with_retries
from ..base.threads import in_background
from ..config import Settings
from ..state.catalog import complete_manifests, named_checkpoint

log = logging.getLogger(__name__)

GLANCE_SECONDS = 5.0


def continuing(settings: Settings) -> Settings:
    """A run keeps the kind of optimizer state that its checkpoint has, whatever would now fit."""
    store, name = open_with_retries(settings.output_dir, settings.upload_timeout), settings.resume_from_checkpoint
    resumed = next(complete_manifests(store), None)
    if name != "latest" and not (resumed and resumed.settings.get("resume_from_checkpoint") == name):
        with suppress(BadInput):  # the claim refuses it, unless the run is finished and has no need of it
            resumed = named_checkpoint(name, store, settings.upload_timeout).manifest()
    return settings.with_defaults(use_8bit_adam=resumed.settings.get("use_8bit_adam", False)) if resumed else settings


def continuing_if_in_reach(settings: Settings) -> Settings:
    """The same, on a machine that may have no way to the output."""
    try:
        return in_background(lambda: continuing(settings)).result(GLANCE_SECONDS)
    except (Failure, FileNotFoundError, TimeoutError):
        named = "" if settings.resume_from_checkpoint == "latest" else f" or {settings.resume_from_checkpoint}"
        log.warning("%s%s cannot be read from here, so this plan is for a new run.", settings.output_dir, named)
        return settings
