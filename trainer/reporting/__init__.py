"""How a run is going, wherever its user looks: the console, metrics.jsonl, trackers and a page in the output."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .reporter import Reporter
    from .sheet import contact_sheet
    from .trackers import check

__all__ = ["Reporter", "check", "contact_sheet"]


def __getattr__(name: str) -> Any:
    """Every part imports `console`, so the rest, which imports those parts in turn, loads only on demand."""
    homes = {"Reporter": ".reporter", "check": ".trackers", "contact_sheet": ".sheet"}
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(homes[name], __name__), name)
