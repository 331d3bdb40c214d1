"""`dreamfleet batch`. Nothing slow is imported until the signal handlers stand, so that an early stop exits 75 too."""

from ...base.errors import Exit
from ...cluster.signals import stop_on_signals


def main(argv: list[str]) -> int:
    with stop_on_signals(last_act=True) as stop:
        from .launcher import launch

        launch(argv, stop)
    return Exit.FINISHED
