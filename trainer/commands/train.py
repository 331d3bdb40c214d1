"""`dreamfleet train`. Nothing slow is imported until the signal handlers stand, so that an early stop exits 75 too."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..base.errors import BadInput, Exit
from ..cluster.signals import stop_on_signals

if TYPE_CHECKING:
    from ..config import Settings


def main(argv: list[str]) -> int:
    with stop_on_signals(last_act=True) as stop:
        from ..parsing import load_settings
        from .launch import refuse_together, train

        try:
            settings = load_settings(argv)
        except BadInput as error:
            refuse_together(error, argv, stop)
        train(settings, stop)
    return Exit.FINISHED


def launch(settings: Settings) -> int:
    """The same, for other commands. They get their signal handlers back."""
    from .launch import train

    with stop_on_signals() as stop:
        train(settings, stop)
    return Exit.FINISHED
