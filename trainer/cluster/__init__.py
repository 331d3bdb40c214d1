"""From the environment to a placement, and from a placement to running workers."""

from .placement import Placement
from .sources import find_placement

__all__ = ["Placement", "find_placement"]
