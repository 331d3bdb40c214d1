"""What a run that has begun decides for its next attempt."""

import logging
import threading
from concurrent.futures import Future

from ..config import Settings
from ..errors import Failure
from ..storage import open_store
from ..storage.catalog import complete_manifests

log = logging.getLogger(__name__)

GLANCE_SECONDS = 5.0


def continuing(settings: Settings) -> Settings:
    """A run keeps the kind of optimizer state that it began with, whatever would now fit."""
    newest = next(complete_manifests(open_store(settings.output_dir)), None)
    return settings.with_defaults(use_8bit_adam=newest.settings.get("use_8bit_adam", False)) if newest else settings


def continuing_if_in_reach(settings: Settings) -> Settings:
    """The same, on a machine that may have no way to the output."""
    answer: Future[Settings] = Future()

    def ask() -> None:
        try:
            answer.set_result(continuing(settings))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="glance", daemon=True).start()  # an executor would be waited for at exit
    try:
        return answer.result(GLANCE_SECONDS)
    except (Failure, FileNotFoundError, TimeoutError):
        log.warning("%s cannot be read from here, so this plan is for a new run.", settings.output_dir)
        return settings
